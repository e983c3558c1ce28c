"""Real servers, and processes that have imported SGLang's runtime.

LAGUNA_TEST_SERVER_ARGS adds arguments to every GPU server, such as another attention backend.
"""

import inspect
import itertools
import multiprocessing
import os
import shlex
import shutil
import subprocess
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from sglang_laguna.backend import FLAG
from sglang_laguna.demo.run import MODEL
from sglang_laguna.testing.check import Reference
from sglang_laguna.testing.network import loopback_only
from sglang_laguna.testing.server import server_environment, start_server
from sglang_laguna.testing.writers import write_dequantized, write_hybrid
from tests.backend import warm


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def checkpoint(tmp_path):
    """Write a model, and return its folder and transformers' copy of it."""

    def write(model=MODEL, **options):
        write_hybrid(model, tmp_path / "hybrid model", **options)
        write_dequantized(model, tmp_path / "dequantized")
        return tmp_path / "hybrid model", Reference(tmp_path / "dequantized")

    return write


@pytest.fixture
def folder(tmp_path):
    write_hybrid(MODEL, tmp_path / "hybrid")
    return tmp_path / "hybrid"


@pytest.fixture
def cleanup():
    """What the test starts runs on a network of its own, and stops with the test."""
    with loopback_only(), ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(tmp_path, cleanup, pytestconfig):
    """Start a server without waiting for it. `path` goes in front of its PYTHONPATH."""
    numbers = itertools.count()

    def start(model, device, *arguments, flag=FLAG, path=(), env=None):
        extra = os.environ.get("LAGUNA_TEST_SERVER_ARGS", "") if device == "cuda" else ""
        arguments = [*shlex.split(f"{extra} {flag}"), *map(str, arguments)]
        folders = [*map(str, path), server_environment(device).get("PYTHONPATH")]
        env = {"PYTHONPATH": os.pathsep.join(filter(None, folders))} | (env or {})
        log = tmp_path / f"server-{next(numbers)}.log"
        is_warm = device == "cpu" and not pytestconfig.getoption("--cold-servers")
        launch = warm.Fork if is_warm else subprocess.Popen
        return cleanup.enter_context(start_server(model, device, log, arguments, env, launch))

    return start


@pytest.fixture
def probe(tmp_path):
    """A folder in which `probe.py` is installed as a plugin."""
    folder = tmp_path / "probe"
    metadata = folder / "probe-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: probe\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[sglang.srt.plugins]\nprobe = probe:register\n")
    shutil.copy(Path(__file__).with_name("probe.py"), folder)
    return folder


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run an `in_sglang` test in a fresh fork of a process that has imported SGLang.

    SGLang patches transformers when it is imported, and the plugin patches SGLang, so neither
    may happen in pytest's own process.
    """
    if not pyfuncitem.get_closest_marker("in_sglang"):
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    on_gpu = pyfuncitem.get_closest_marker("gpu") is not None
    # A process that has touched CUDA cannot fork.
    context = multiprocessing.get_context("spawn") if on_gpu else warm.context()
    env = server_environment("cuda" if on_gpu else "cpu")
    with mock.patch.dict(os.environ, env, clear=True):
        reader, writer = context.Pipe(duplex=False)
        inherited = None if on_gpu else env
        child = context.Process(target=run_test, args=(test, arguments, inherited, writer))
        child.start()
    writer.close()
    try:
        failure = reader.recv()
    finally:
        child.kill()
        child.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True


def run_test(test, arguments, env, report):
    try:
        if env:
            warm.adopt(env)
        with loopback_only():
            test(**arguments)
    except BaseException:
        report.send(traceback.format_exc())
    else:
        report.send(None)
