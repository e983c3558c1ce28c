import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import tvm_ffi

from sglang_laguna.errors import LagunaError
from sglang_laguna.ops import cuda, jit

TARGET = jit.Target(80, 3, True)
BUILD = "from sglang_laguna.ops import jit; print(jit.library_for(jit.Target(80, 3, True)))"
# Notes each link, and holds it back while a file named `pause` exists.
FAKE_NVCC = """#!/bin/bash
here=$(dirname "$0"); output=${@: -1}
case "$*" in *--dryrun*) exit;; esac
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


@pytest.fixture
def fake_toolkit(tmp_path, monkeypatch, cache):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text(FAKE_NVCC)
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return tmp_path / "bin"


def start_build():
    return subprocess.Popen(
        [sys.executable, "-c", BUILD], stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    "target",
    [
        jit.Target(80, 3, True),
        jit.Target(89, 4, False),
        jit.Target(90, 3, True),
        jit.Target(100, 2, False),
        jit.Target(120, 3, True),
        jit.Target(121, 2, True),
    ],
    ids=lambda target: f"sm_{target.arch}",
)
def test_the_kernels_build_for_every_card(target, cache, monkeypatch):
    messages, run = [], jit._run
    monkeypatch.setattr(jit, "_run", lambda *args: messages.append(run(*args)) or messages[-1])
    module = tvm_ffi.load_module(str(jit.library_for(target)))
    assert module.implements_function("run") and module.implements_function("cast")
    assert "serialized" not in "".join(messages)


def test_a_killed_build_leaves_nothing_that_loads(fake_toolkit, cache):
    (fake_toolkit / "pause").touch()
    build = start_build()
    wait_until((fake_toolkit / "links").exists)
    os.killpg(build.pid, signal.SIGKILL)
    build.communicate()
    (fake_toolkit / "pause").unlink()
    assert jit.library_for(TARGET).read_text() == "whole"
    assert sorted(path.suffix for path in cache.iterdir()) == [".lock", ".so"]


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
    monkeypatch.setattr(jit.shutil, "which", lambda *args, **named: None)
    with pytest.raises(LagunaError, match="install the CUDA toolkit"):
        jit.library_for(TARGET)


def test_an_old_card_is_refused(monkeypatch):
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    with pytest.raises(LagunaError, match="Tesla T4 is sm_75"):
        cuda.kernels_for(torch.device("cuda", 7), torch.bfloat16, 3)


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(LagunaError, match="ROCm"):
        cuda.kernels_for(torch.device("cuda", 7), torch.bfloat16, 3)
