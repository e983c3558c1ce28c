"""The package as users install it, and on the newest SGLang."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path

import pytest
import requests

from sglang_laguna.testing.check import ask
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT

ROOT = Path(__file__).parents[2]
NEWEST_SGLANG = Path(sys.prefix, "newest-sglang")


def pip(*arguments):
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *offline], check=True)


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


@pytest.mark.server
def test_the_wheel_runs_the_demo_outside_the_checkout(source, tmp_path):
    site = tmp_path / "site"
    pip("wheel", source, "--wheel-dir", tmp_path)
    pip("install", *tmp_path.glob("*.whl"), "--target", site)
    check_contents(site)

    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    demo = subprocess.run(
        [sys.executable, site / "bin/sglang-laguna", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    print(demo.stdout, demo.stderr)
    assert demo.returncode == 0
    assert "weights are random" in demo.stdout and "PASS" in demo.stdout


def test_an_install_from_git_has_the_same_contents(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Source"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    pip("install", f"git+{source.as_uri()}", "--target", tmp_path / "site")
    check_contents(tmp_path / "site")


@pytest.mark.server
@pytest.mark.skipif(
    not (NEWEST_SGLANG.exists() or os.environ.get("CI")),
    reason="`make test` installs the newest SGLang",
)
def test_the_newest_sglang_serves(checkpoint, serve):
    folder, reference = checkpoint()
    (newest,) = Distribution.discover(name="sglang", path=[str(NEWEST_SGLANG)])
    server = serve(folder, "cpu", path=[NEWEST_SGLANG])
    server.wait_for()
    assert reference.median_error(ask(server)) < LOGPROB_LIMIT
    assert requests.get(f"{server.url}/server_info", timeout=60).json()["version"] == newest.version
