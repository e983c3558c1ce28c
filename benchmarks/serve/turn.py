"""A server's turn on the card. It has a process of its own, and a folder through which it talks."""

from __future__ import annotations

import json
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from benchmarks.serve.timing import Workload
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.server import ProcessGroup

_POLL_SECONDS = 0.1
_WORKER = (sys.executable, "-m", "benchmarks.serve.worker")


@dataclass(frozen=True)
class Turn:
    engine: Literal["sglang", "exllamav3"]
    model: Path
    vocab: int
    workload: Workload
    folder: Path
    arguments: Sequence[str] = ()  # SGLang's
    profile: bool = False
    device: str = "cuda"

    def wait(self) -> None:
        """Called by a server that has done its imports, before it loads anything."""
        (self.folder / "waiting").touch()
        while not (self.folder / "go").exists():
            time.sleep(_POLL_SECONDS)

    def record(self, **figures: Any) -> None:
        write_json(self.folder / "figures.json", self.figures() | figures)

    def figures(self) -> dict[str, Any]:
        path = self.folder / "figures.json"
        return json.loads(path.read_bytes()) if path.exists() else {}

    def finish(self) -> None:
        (self.folder / "finished").touch()


class Worker(ProcessGroup):
    """The process that takes a turn."""

    def __init__(
        self, turn: Turn, log: Path, env: Mapping[str, str], command: Sequence[str] = _WORKER
    ) -> None:
        self.turn, root = turn, Path(__file__).parents[2]
        super().__init__(command, log, stdin=subprocess.PIPE, bufsize=0, cwd=root, env=env)
        assert self.process.stdin
        self.process.stdin.write(pickle.dumps(turn))

    def await_imports(self, deadline: float) -> None:
        self._await((self.turn.folder / "waiting").exists, deadline)

    def take_turn(self, deadline: float) -> None:
        (self.turn.folder / "go").touch()
        self._await((self.turn.folder / "finished").exists, deadline)

    def _await(self, has_happened: Callable[[], bool], deadline: float) -> None:
        while not has_happened():
            if self.process.poll() is not None:
                raise self._failure(f"It stopped with status {self.process.returncode}")
            if time.monotonic() > deadline:
                raise self._failure("It outlasted --patience")
            time.sleep(_POLL_SECONDS)

    def _failure(self, what: str) -> LagunaError:
        return LagunaError(f"{what}.\n{self.log} ends:\n{self.last_output()}")
