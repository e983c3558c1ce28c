"""Starting and stopping `sglang serve`."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import requests

from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.network import HOST, free_port, needs_tcp_store

CPU_SHIM = Path(__file__).parent / "cpu_shim"
Launch = Callable[..., "subprocess.Popen[bytes]"]

# What the `sglang` script runs, under this interpreter whatever PATH holds.
_SGLANG = (sys.executable, "-c", "from sglang.cli.main import main; main()")
_READY = "ready to roll"
_START_SECONDS = 900
_STORE_SETTING = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"
_ARGUMENTS = {
    # An idle scheduler would otherwise spin on a core.
    "cpu": "--device cpu --attention-backend torch_native --disable-hybrid-swa-memory "
    "--sleep-on-idle",
    # Triton attention runs on every card, and small limits shorten graph capture.
    "cuda": "--attention-backend triton --sampling-backend pytorch --max-running-requests 16 "
    "--cuda-graph-max-bs-decode 8 --cuda-graph-max-bs-prefill 256",
}


class ProcessGroup:
    """A program that writes to a log. It is killed, with its children, on exit."""

    def __init__(
        self, command: Sequence[str], log: Path, launch: Launch = subprocess.Popen, **options: Any
    ) -> None:
        self.log, self._stopped = log, False
        with log.open("wb") as stream:
            self.process = launch(
                command, stdout=stream, stderr=subprocess.STDOUT, start_new_session=True, **options
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> None:
        if not self._stopped:  # by now its id may be another's
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self._stopped = True
        self.process.wait()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def last_output(self) -> str:
        return "\n".join(self.output().splitlines()[-30:])


class Process(ProcessGroup):
    """A program that serves HTTP on `port`."""

    def __init__(
        self,
        command: Sequence[str],
        port: int,
        log: Path,
        env: Mapping[str, str],
        launch: Launch = subprocess.Popen,
    ) -> None:
        self.url = f"http://{HOST}:{port}"
        self._scratch = tempfile.TemporaryDirectory(prefix="sglang-laguna-")
        if not needs_tcp_store(list(map(str, command))):
            env = {**env, _STORE_SETTING: f"file://{self._scratch.name}/store"}
        command = [*command, "--host", HOST, "--port", str(port)]
        super().__init__(command, log, launch, stdin=subprocess.DEVNULL, env=env)

    def stop(self) -> None:
        super().stop()
        self._scratch.cleanup()

    def wait_for(self, text: str = _READY) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while text not in self.output():
            if self.process.poll() is not None:
                raise self._failure("stopped")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {_START_SECONDS} s")
            time.sleep(0.25)

    def post(self, path: str, body: Mapping[str, Any], **options: Any) -> requests.Response:
        return self.request("POST", path, body, **options)

    def request(
        self, method: str, path: str, body: Mapping[str, Any] | None = None, **options: Any
    ) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False  # a proxy cannot reach this host's loopback
            try:
                return session.request(method, self.url + path, json=body, timeout=300, **options)
            except requests.RequestException as error:
                raise self._failure(f"did not answer {path}") from error

    def _failure(self, what: str) -> LagunaError:
        return LagunaError(f"The server {what}. Its log ends:\n{self.last_output()}")


def start_server(
    model: Path | str,
    device: str,
    log: Path,
    arguments: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    launch: Launch = subprocess.Popen,
) -> Process:
    """Later `arguments` override the trial's own, and `env` overrides its environment."""
    command = [*_SGLANG, "serve", "--model-path", str(model), "--max-total-tokens", "4096"]
    command += [*_ARGUMENTS[device].split(), *arguments]
    return Process(command, free_port(), log, server_environment(device) | dict(env or {}), launch)


def server_environment(device: str) -> dict[str, str]:
    # These describe another checkpoint.
    settings = (
        "LAGUNA_HYBRID_TIER",
        "LAGUNA_HYBRID_TAIL_DIR",
        "LAGUNA_HYBRID_TIER_MAP",
        "LAGUNA_HYBRID_UP_SCALE",
    )
    env = {name: value for name, value in os.environ.items() if name not in settings}
    # Without SGLANG_HOST_IP, SGLang may probe a public address to learn its own.
    env |= {"SGLANG_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env |= {"HF_HUB_OFFLINE": "1", "no_proxy": HOST, "PYTHONUNBUFFERED": "1"}
    # SGLang's own kernel builds call ninja, which is not on PATH unless the venv is active.
    env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if device == "cpu":
        env |= {"SGLANG_USE_CPU_ENGINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        env["TORCHDYNAMO_DISABLE"] = "1"  # compiling SGLang's small helpers outlasts the trial
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CPU_SHIM), env.get("PYTHONPATH")]))
    return env
