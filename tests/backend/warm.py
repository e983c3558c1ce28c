"""Forks of a process that has imported SGLang, in the place of new interpreters on the CPU.

Importing is nine tenths of a small server's start, and each of its processes does it. A fork has
loaded no plugin and has parsed no argument, so workers still learn all they know from SGLang.
A server whose environment would change an import gets its own imports.
"""

import ctypes
import fcntl
import json
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import pkgutil
import socket
import sys
import threading
import traceback
from pathlib import Path
from unittest import mock

from sglang_laguna.testing.server import server_environment

ROOT = Path(__file__).parents[2]
_ENVIRONMENT = server_environment("cpu")  # before any test has changed it
# Imports read these, but only for the level of a log, or to the effect of the default.
_SET_BY_LAUNCHER = {
    "CUTE_DSL_LOG_LEVEL": "30",
    "CUTE_DSL_LOG_TO_CONSOLE": "1",
    "SGLANG_ENABLE_TORCH_COMPILE": "0",
}
_IMPORT_AGAIN = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.backend import preloaded, warm
warm.become_launcher(sys.argv[1:], preloaded.given_environment)
"""
_STANDBYS = 3  # two ranks and the detokenizer; any further process is a new interpreter
_SPARE_DESCRIPTORS = 512


def context():
    """Its processes are such forks. Each must call `adopt` first."""
    found = multiprocessing.get_context("forkserver")
    found.set_forkserver_preload(["tests.backend.preloaded"])
    path = os.pathsep.join([_ENVIRONMENT["PYTHONPATH"], str(ROOT)])
    with mock.patch.dict(os.environ, _ENVIRONMENT | {"PYTHONPATH": path}, clear=True):
        multiprocessing.forkserver.ensure_running()
    return found


def adopt(env):
    """Take on an environment, but for what the imports have set."""
    from tests.backend import preloaded

    before, after = preloaded.given_environment, preloaded.imported_environment
    os.environ.clear()
    os.environ.update({name: it for name, it in after.items() if before.get(name) != it} | env)
    sys.path[:0] = _path(env)


def _path(env):
    return [it for it in env.get("PYTHONPATH", "").split(os.pathsep) if it]


def _replaces_a_module(env):
    from tests.backend import preloaded

    added = [it for it in _path(env) if it not in _path(preloaded.given_environment)]
    return any(module.name in sys.modules for module in pkgutil.iter_modules(added))


def _changed_settings(env):
    """Those that the imports read, and that are otherwise in `env`."""
    from tests.backend import preloaded

    given = preloaded.given_environment
    alike = given, preloaded.imported_environment, given | _SET_BY_LAUNCHER
    read = preloaded.settings_read - {"PYTHONPATH", "PYTEST_CURRENT_TEST"}
    return [name for name in read if all(env.get(name) != it.get(name) for it in alike)]


class Fork:
    """As much of `subprocess.Popen` as a test's server needs, for `python -c CODE ...`."""

    def __init__(self, command, *, stdout, env, **_):
        network = f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"
        forks = context()
        started, notice = forks.Pipe(duplex=False)
        arguments = [*map(str, command)], dict(env), stdout.name, network, notice
        self._process = forks.Process(target=_launch, args=arguments)
        self._process.start()
        notice.close()
        started.recv()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()


def _launch(command, env, log, network, notice):
    os.setsid()
    if not os.path.samefile(network, "/proc/self/ns/net"):
        with open(network, "rb") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), "could not join the test's network")
    with open(log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    notice.send(None)
    notice.close()
    if _replaces_a_module(env):
        os.execve(command[0], command, env)
    if _changed_settings(env):
        os.execve(sys.executable, [sys.executable, "-c", _IMPORT_AGAIN, *command], env)
    become_launcher(command, env)


def become_launcher(command, env):
    _spawn_from([_standby() for _ in range(_STANDBYS)])
    _run(command, env)


def _run(command, env):
    adopt(env)
    code, *arguments = command[command.index("-c") + 1 :]
    sys.argv = ["-c", *arguments]
    exec(code, {"__name__": "__main__"})


def _standby():
    """A child that waits to be told what to run. It is forked before the launcher has any state."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if pid := os.fork():
        theirs.close()
        return pid, ours
    status = 1
    try:
        order, received, *_ = socket.recv_fds(theirs, 2**20, 64)
        theirs.close()
        ours.close()
        command, env, numbers = json.loads(order)
        # The command and its pickles name descriptors by the launcher's numbers.
        moved = [fcntl.fcntl(it, fcntl.F_DUPFD_CLOEXEC, _SPARE_DESCRIPTORS) for it in received]
        for descriptor in received:
            os.close(descriptor)
        for descriptor, number in zip(moved, numbers, strict=True):
            os.dup2(descriptor, number)
            os.close(descriptor)
        if changed := _changed_settings(env):
            print("Importing again, since the launcher has set", *changed, flush=True)
            os.execve(command[0], command, env)
        _run(command, env)
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _spawn_from(standbys):
    spawn = multiprocessing.util.spawnv_passfds

    def hand_over(path, command, descriptors):
        if not standbys or "--multiprocessing-fork" not in command:
            return spawn(path, command, descriptors)
        pid, channel = standbys.pop()
        order = [[*map(os.fsdecode, command)], dict(os.environ), descriptors]
        socket.send_fds(channel, [json.dumps(order).encode()], descriptors)
        return pid

    multiprocessing.util.spawnv_passfds = hand_over
