"""The package as users install it, and on the oldest SGLang."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import nullcontext, suppress
from functools import partial
from importlib.metadata import Distribution
from ipaddress import ip_address
from pathlib import Path
from unittest import mock

import psutil
import pytest
import requests
from packaging.requirements import Requirement

from sglang_laguna.demo.run import run_demo
from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.check import Reference, ask
from sglang_laguna.testing.random_model import LAGUNA_S
from sglang_laguna.testing.server import CPU_SHIM
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from sglang_laguna.testing.writers import write_hybrid
from tests.backend.test_packs import PACKS, check
from tests.convert.cases import write_source, write_text

ROOT = Path(__file__).parents[2]
SITE = Path(sysconfig.get_path("purelib"))  # `make test` lays the newest SGLang over the one here


def pip(*arguments):
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *offline], check=True)


def install_wheel(source, site):
    pip("wheel", source, "--wheel-dir", site.parent)
    pip("install", *site.parent.glob("*.whl"), "--target", site)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in paths}


@pytest.fixture
def source(tmp_path):
    """A copy of what gets packaged, since a build writes into its source."""
    copy = tmp_path / "source"
    for folder in ("sglang_laguna", "kernels"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", *ROOT.glob("*.md")):
        shutil.copy(file, copy)
    return copy


def check_contents(site):
    kernels = {"kernels" / path for path in files_in(ROOT / "kernels")}
    assert any(path.suffix == ".cu" for path in kernels)
    assert files_in(site / "sglang_laguna") == files_in(ROOT / "sglang_laguna") | kernels
    (distribution,) = Distribution.discover(path=[str(site)])
    assert distribution.entry_points.select(group="sglang.srt.plugins").names == {"laguna_hybrid"}
    (sglang,) = (it for it in map(Requirement, distribution.requires) if it.name == "sglang")
    releases = ["0.5.22", "0.5.23", "1.0.1", "1.0.1.post1", "1.0.2", "1.1.0", "2.0.0"]
    assert list(sglang.specifier.filter(releases)) == ["0.5.23", "1.0.1"]


def listening(process):
    """The addresses on which a process and its children take TCP connections."""
    addresses = set()
    with suppress(psutil.Error):
        for member in (parent := psutil.Process(process.pid), *parent.children(recursive=True)):
            sockets = member.net_connections("tcp")
            addresses |= {it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN}
    return addresses


@pytest.mark.server
def test_the_wheel_runs_the_demo_without_root_and_on_loopback_only(source, tmp_path, cleanup):
    install_wheel(source, site := tmp_path / "site")
    check_contents(site)

    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    as_user = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"] * (os.getuid() == 0)
    log, addresses = tmp_path / "demo.log", set()
    demo = subprocess.Popen(
        [*as_user, sys.executable, site / "bin/sglang-laguna", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        stdout=cleanup.enter_context(log.open("wb")),
        stderr=subprocess.STDOUT,
    )
    cleanup.callback(demo.terminate)
    while demo.poll() is None:
        addresses |= listening(demo)
        time.sleep(0.5)
    print(output := log.read_text())
    assert demo.returncode == 0
    assert "weights are random" in output and "PASS" in output
    assert addresses and all(ip_address(it).is_loopback for it in addresses), addresses


@pytest.mark.parametrize("flags", ["--dp-size 2", "--dp=2", "--tp-size 2 --dist-init-addr a:1"])
def test_without_a_network_of_its_own_the_demo_refuses_flags_that_open_a_port(flags):
    with (
        mock.patch("sglang_laguna.demo.run.loopback_only", lambda: nullcontext(False)),
        pytest.raises(LagunaError, match=r"With --d\S+ the server would listen on every interface"),
    ):
        run_demo(flags.split())


def install_from_git(source, site):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Source"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    pip("install", f"git+{source.as_uri()}", "--target", site)


def test_an_install_from_git_has_the_same_contents(source, tmp_path):
    install_from_git(source, tmp_path / "site")
    check_contents(tmp_path / "site")


@pytest.mark.server
@pytest.mark.thorough
@pytest.mark.parametrize("install", [install_wheel, install_from_git])
def test_an_installed_copy_converts_a_model_and_serves_it(
    install, source, serve, tmp_path, monkeypatch
):
    install(source, site := tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    write_source("bf16", model := tmp_path / "model")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    run = partial(subprocess.check_output, env=os.environ | {"PYTHONPATH": path}, text=True)
    found = run([sys.executable, "-c", "import sglang_laguna; print(sglang_laguna.__file__)"])
    assert found.startswith(str(site))
    options = ["--calibration", write_text(tmp_path / "text"), "--accept-uncalibrated"]
    options += ["--tokens", "512", "--bpw", "8"]
    run([sys.executable, site / "bin/sglang-laguna", "convert", model, "out", *options])
    server = serve(tmp_path / "out", "cpu", path=[site])
    server.wait_for()
    assert Reference(model).median_error(ask(server)) < LOGPROB_LIMIT


@pytest.mark.server
def test_the_oldest_sglang_serves(serve):
    server = serve(PACKS / "laguna-mul1", "cpu", flag="--quantization exl3", path=[CPU_SHIM, SITE])
    server.wait_for()
    check([server], "laguna-mul1", "cpu")
    assert requests.get(f"{server.url}/server_info", timeout=60).json()["version"] == "0.5.23"


def test_fit_sizes_the_cache_on_the_oldest_sglang(tmp_path):
    write_hybrid(LAGUNA_S, tmp_path, weights=False)
    path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    program = [sys.executable, "-c", "from sglang_laguna.cli.main import main; main()"]
    flags = ["--gpu-gib", "79.65", "--mem-fraction-static", "0.9", "--json"]
    output = subprocess.check_output(
        [*program, "fit", tmp_path, *flags], env=os.environ | {"PYTHONPATH": path}
    )
    tokens = [cache["kv_tokens"] for cache in json.loads(output)["caches"]]
    assert tokens == pytest.approx([217_294 / 2, 217_294], rel=0.01)  # as an H100's server logged
