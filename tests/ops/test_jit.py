import errno
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import tvm_ffi
from typer.testing import CliRunner

from sglang_laguna.cli.main import app
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import ENCODINGS
from sglang_laguna.ops import cuda, jit, toolkit


def target(arch, *names, int8=False):
    return jit.Target(arch, frozenset(ENCODINGS[name] for name in names), int8)


TARGET = target(80, "nvfp4")
BUILD = "from tests.ops.test_jit import TARGET, jit; print(jit.library_for(TARGET))"
# Notes each link, and holds it back while a file named `pause` exists.
FAKE_NVCC = """#!/bin/bash
here=$(dirname "$0"); output=${@: -1}
case "$*" in
    *--dryrun*) [ ! -e "$here/no-gcc" ]; exit;;
    --version) echo "Cuda compilation tools, release, V$(cat "$here/version")"; exit;;
    --list-gpu-arch) echo compute_80 compute_90 compute_120; exit;;
esac
printf half >"$output"
if [ "$output" = whole.so ]; then
    echo link >>"$here/links"
    while [ -e "$here/pause" ]; do sleep 0.05; done
fi
printf whole >"$output"
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(jit.CACHE_SETTING, str(tmp_path / "kernel cache"))
    return tmp_path / "kernel cache"


def write_toolkit(folder, version):
    folder.mkdir()
    (folder / "version").write_text(version)
    (folder / "nvcc").write_text(FAKE_NVCC)
    (folder / "nvcc").chmod(0o755)
    return folder


@pytest.fixture
def fake_toolkit(tmp_path, monkeypatch, cache):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return write_toolkit(tmp_path / "bin", "12.8.61")


def start_build():
    return subprocess.Popen(
        [sys.executable, "-c", BUILD], stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


HOPPER = target(90, "K5-mul1", int8=True)
OTHER_CARDS = [
    target(80, "K1-3inst"),
    target(89, "K1.5-mul1"),
    target(100, "mxfp4"),
    target(120, "K8-mul1", int8=True),
    target(121, "K3-mcg"),
    *jit.linear_targets(80, [ENCODINGS["K3-mcg"]]),
    *jit.linear_targets(120, [ENCODINGS["K8-mul1"]]),
]


def hurry(nvcc):
    """Optimising takes most of a build's time, and decides nothing about what compiles."""
    return ["--Ofast-compile=max"] if toolkit.nvcc_version(nvcc) >= (13,) else []


def build_and_load(target, monkeypatch, extra_flags=lambda command: []):
    messages = []

    def run(command, folder):
        messages.append(toolkit.run_nvcc([*command, *extra_flags(command)], folder))

    monkeypatch.setattr(jit, "run_nvcc", run)
    module = tvm_ffi.load_module(str(jit.library_for(target)))
    assert module.implements_function("multiply" if target.linears else "run")
    assert module.implements_function("expand" if target.linears else "cast")
    assert "serialized" not in "".join(messages)
    return "".join(messages)


@pytest.mark.thorough
@pytest.mark.parametrize("linears", [False, True])
@pytest.mark.parametrize("arch", [89, 120, 121])
def test_no_kernel_spills_on_a_small_card(arch, linears, cache, monkeypatch):
    names = ("K2-pair", "K2.5-pair", "K3-pair", "K3.5-pair", "K4-pair", "K5-mul1")
    wanted = replace(target(arch, *names, int8=not linears), linears=linears)
    report = build_and_load(wanted, monkeypatch, lambda command: ["-Xptxas=-v"])
    assert set(re.findall(r"(\d+) bytes spill stores", report)) == {"0"}


@pytest.mark.parametrize("target", [HOPPER, *jit.linear_targets(90, HOPPER.encodings)], ids=str)
def test_hoppers_library_builds_and_its_mmas_are_not_serialised(target, cache, monkeypatch):
    def hurry_all_but_hoppers_own(command):
        own = any(isinstance(word, Path) and "hopper" in word.name for word in command)
        return [] if own else hurry(command[0])

    build_and_load(target, monkeypatch, hurry_all_but_hoppers_own)


@pytest.mark.parametrize("target", OTHER_CARDS, ids=str)
def test_the_device_code_compiles_for_every_other_card(target, tmp_path):
    nvcc = toolkit.find_nvcc(target.arch)
    (tmp_path / jit.CODECS_HEADER).write_text(target.codecs_header)
    sources = [source for source in target.sources if source.suffix == ".cu"]
    # Routing knows no codec, and of a card only whether it is older than Hopper.
    if target.arch not in (80, 120):
        sources = [source for source in sources if source.parent.name != "routing"]
    flags = [*target.flags, *hurry(nvcc), "-I.", *jit.include_flags(), "-cubin"]
    toolkit.run_nvcc([nvcc, *flags, *sources], tmp_path)
    assert len(list(tmp_path.glob("*.cubin"))) == len(sources) > 0


@pytest.mark.thorough
@pytest.mark.parametrize("target", OTHER_CARDS, ids=str)
def test_every_other_cards_library_builds_as_for_a_server(target, cache, monkeypatch):
    build_and_load(target, monkeypatch)


def test_a_killed_build_leaves_nothing_that_loads(fake_toolkit, cache):
    (fake_toolkit / "pause").touch()
    build = start_build()
    wait_until((fake_toolkit / "links").exists)
    os.killpg(build.pid, signal.SIGKILL)
    build.communicate()
    (fake_toolkit / "pause").unlink()
    assert jit.library_for(TARGET).read_text() == "whole"
    assert sorted(path.suffix for path in cache.iterdir()) == [".json", ".lock", ".so"]


@pytest.mark.parametrize("left", ["", "who", "wh0le"])
def test_a_damaged_library_is_built_again_or_named(left, fake_toolkit, monkeypatch):
    library = jit.library_for(TARGET)
    library.write_text(left)
    assert jit.library_for(TARGET).read_text() == "whole"
    library.write_text(left)
    monkeypatch.setattr(toolkit, "_candidates", list)
    with pytest.raises(LagunaError, match=f"{library.name}: it is damaged"):
        jit.library_for(TARGET)


def test_the_experts_library_does_not_stand_in_for_the_linears(fake_toolkit, monkeypatch):
    experts = target(80, "K4-mul1")
    library = jit.library_for(experts)
    monkeypatch.setattr(toolkit, "_candidates", list)
    with pytest.raises(
        LagunaError, match=f"(?s)linears: K4-mul1.*{library.name}: it is for experts"
    ):
        jit.library_for(*jit.linear_targets(80, experts.encodings))


def test_two_ranks_build_once_and_a_warm_start_builds_nothing(fake_toolkit):
    (fake_toolkit / "pause").touch()
    builds = [start_build(), start_build()]
    wait_until((fake_toolkit / "links").exists)
    time.sleep(1)
    (fake_toolkit / "pause").unlink()
    libraries = {build.communicate()[0].strip() for build in builds}
    assert libraries == {str(jit.library_for(TARGET))}
    assert (fake_toolkit / "links").read_text() == "link\n"


def test_a_cache_that_cannot_be_written_names_the_setting(fake_toolkit, cache):
    cache.write_text("a file where the folder should be, since root may write anywhere")
    with pytest.raises(LagunaError, match="set LAGUNA_HYBRID_CACHE_DIR to a writable folder"):
        jit.library_for(TARGET)


def test_a_missing_nvcc_says_what_to_install(cache, monkeypatch):
    monkeypatch.setattr(toolkit.shutil, "which", lambda *args, **named: None)
    with pytest.raises(LagunaError, match="install the CUDA toolkit"):
        jit.library_for(TARGET)


def test_the_first_nvcc_that_knows_the_card_is_taken(fake_toolkit, tmp_path, monkeypatch):
    old = write_toolkit(tmp_path / "old", "11.5.119")
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.setenv("PATH", f"{old}:{fake_toolkit}:{os.environ['PATH']}")
    assert toolkit.find_nvcc(120) == fake_toolkit / "nvcc"
    assert toolkit.find_nvcc(121).parent not in (old, fake_toolkit)
    with pytest.raises(LagunaError, match=r"sm_990 .*old/nvcc is 11\.5; .* is 12\.8, which does"):
        jit.require_compiler(990)


def test_another_nvcc_builds_anew_and_none_takes_what_is_there(fake_toolkit, monkeypatch):
    first = jit.library_for(TARGET)
    (fake_toolkit / "version").write_text("12.9.41")
    second = jit.library_for(TARGET)
    assert first != second and (fake_toolkit / "links").read_text() == "link\nlink\n"
    monkeypatch.setattr(toolkit.shutil, "which", lambda *args, **named: None)
    jit.require_compiler(80)
    assert jit.library_for(TARGET) == second


PACK = str(Path(__file__).parents[1] / "golden/packs/qwen3-mixed")
PACKS_RATES = ("K2-mul1", "K2.5-mul1", "K3.5-mul1", "K5-mul1")


def build(*arguments, **env):
    return CliRunner().invoke(app, ["build", PACK, *arguments], env=env, catch_exceptions=False)


@pytest.fixture(params=["no nvcc", "no g++", "read-only, with another nvcc"])
def lose_the_means_to_build(request, fake_toolkit, monkeypatch):
    def read_only(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    def lose():
        found = [] if request.param == "no nvcc" else [fake_toolkit / "nvcc"]
        monkeypatch.setattr(toolkit, "_candidates", lambda: found)
        (fake_toolkit / "version").write_text("13.0.1")
        if request.param == "no g++":
            (fake_toolkit / "no-gcc").touch()
        elif found:
            monkeypatch.setattr(jit.tempfile, "TemporaryFile", read_only)

    return lose


def test_build_makes_what_a_server_will_ask_for(lose_the_means_to_build):
    built = build("--arch", "sm_120", "--arch", "9.0").stdout.splitlines()
    lose_the_means_to_build()
    linears = [ENCODINGS["K4-mul1"], ENCODINGS["K6-mul1"]]
    wanted = [
        (target(sm, *PACKS_RATES), *jit.linear_targets(sm, linears), jit.lone_target(sm, "offload"))
        for sm in (90, 120)
    ]
    assert built == [str(jit.library_for(each)) for pair in wanted for each in pair]


def test_a_library_with_more_in_it_stands_in_where_none_can_be_built(lose_the_means_to_build):
    built = build("--arch", "90", LAGUNA_HYBRID_ACTIVATIONS="int8").stdout.splitlines()[0]
    lose_the_means_to_build()
    for wanted in (target(90, *PACKS_RATES, int8=True), target(90, "K5-mul1")):
        assert str(jit.library_for(wanted)) == built


def test_a_miss_says_what_was_wanted_what_is_there_and_how_they_differ(
    lose_the_means_to_build, monkeypatch
):
    wanted = target(90, "K3-mul1", "nvfp4", int8=True)
    there = {
        "it is for sm_120": jit.library_for(target(120, "K3-mul1", "nvfp4", int8=True)),
        "it has K3-mul1, but not nvfp4": jit.library_for(target(90, "K3-mul1", int8=True)),
        "it has no int8 kernels": jit.library_for(target(90, "K3-mul1", "nvfp4")),
    }
    with monkeypatch.context() as older:
        older.setattr(tvm_ffi, "__version__", "0.0.1")
        there["it was built with apache-tvm-ffi 0.0.1, not "] = jit.library_for(wanted)
    with monkeypatch.context() as edited:
        edited.setattr(jit, "_digest", lambda target: "0" * 16)
        there["it was built from other sources"] = jit.library_for(wanted)
    lose_the_means_to_build()
    with pytest.raises(LagunaError) as caught:
        jit.require_library(wanted)
    message = str(caught.value)
    assert message.startswith("The kernels for sm_90 (K3-mul1, nvfp4, int8) are not built.")
    assert "`LAGUNA_HYBRID_ACTIVATIONS=int8 sglang-laguna build MODEL --arch 90`" in message
    for difference, library in there.items():
        assert f"{library.name}: {difference}" in message


def test_a_cache_for_another_card_is_told_before_any_download(fake_toolkit, monkeypatch):
    library = jit.library_for(TARGET)
    monkeypatch.setattr(toolkit, "_candidates", list)
    with pytest.raises(LagunaError, match=rf"(?s)for sm_120 .*{library.name}: it is for sm_80"):
        jit.require_compiler(120)


@pytest.mark.parametrize(
    ("arch", "cause"), [("hopper", "compute capability"), ("12", "such as 120"), ("75", "sm_80")]
)
def test_build_refuses_a_bad_arch(arch, cause, fake_toolkit):
    with pytest.raises(LagunaError, match=cause):
        build("--arch", arch)


def test_build_says_that_a_pack_has_no_tier_to_choose(fake_toolkit):
    assert "TIER is ignored" in build("--arch", "90", LAGUNA_HYBRID_TIER="TR2").stderr


def test_an_old_card_is_refused(monkeypatch):
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    with pytest.raises(LagunaError, match="Tesla T4 is sm_75"):
        cuda.card_arch(7)


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(LagunaError, match="ROCm"):
        cuda.card_arch(7)
