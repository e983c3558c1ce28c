"""Giving the servers their turns, and gathering their figures in the results file."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks.serve.models import PAIRED, STOCK, Pack
from benchmarks.serve.timing import Workload
from benchmarks.serve.turn import Turn, Worker
from sglang_laguna.backend import NAME
from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.network import loopback_only
from sglang_laguna.testing.server import server_environment
from sglang_laguna.units import GIB

_OURS = ("--moe-runner-backend", NAME)
_LINEARS = "LAGUNA_HYBRID_LINEARS"
# Or the user's shell could put another path under a server's name.
_CLEARED = (_LINEARS, "LAGUNA_HYBRID_ACTIVATIONS", "LAGUNA_HYBRID_PORTABLE")
_RELEASE_SECONDS = 30
_BEGAN = time.monotonic()


@dataclass(frozen=True)
class Contender:
    engine: Literal["sglang", "exllamav3"]
    arguments: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    pack: Pack | None = STOCK


# `nvfp4` is last, since it needs nearly all of an 80 GB card.
CONTENDERS = {
    "packed": Contender("sglang", _OURS),
    "decoded": Contender("sglang", _OURS, {_LINEARS: "decoded"}),
    "exllamav3": Contender("exllamav3"),
    "paired": Contender("sglang", _OURS, pack=PAIRED),
    "nvfp4": Contender("sglang", ("--load-format", "dummy"), pack=None),
}


def sglang_arguments(workload: Workload) -> list[str]:
    most = str(max(*workload.requests, workload.routed_requests))
    graphs = sorted({*workload.requests, workload.routed_requests})
    return [
        *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
        *("--max-total-tokens", str(workload.cache_tokens), "--max-running-requests", most),
        *("--cuda-graph-max-bs-decode", most, "--cuda-graph-bs-decode", *map(str, graphs)),
        *("--chunked-prefill-size", str(workload.long_prompt_tokens)),
        "--disable-prefill-cuda-graph",
        "--disable-radix-cache",
        # SGLang wants room for every request's whole window, though it takes only the tokens above.
        *("--mem-fraction-static", "0.99"),
    ]


@contextmanager
def started(
    turns: Mapping[str, Turn], logs: Path, contenders: Mapping[str, Contender] = CONTENDERS
) -> Iterator[dict[str, Worker]]:
    """All at once, so that their imports overlap."""
    with loopback_only(), ExitStack() as stack:
        workers = {}
        for name, turn in turns.items():
            env = {k: v for k, v in server_environment(turn.device).items() if k not in _CLEARED}
            worker = Worker(turn, logs / f"{name}.log", env | dict(contenders[name].env))
            workers[name] = stack.enter_context(worker)
        yield workers


def take_turns(
    workers: Mapping[str, Worker], patience: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each server's figures. None loads before all are waiting, so a turn has the host alone."""
    deadline, waiting = time.monotonic() + patience, {}
    for name, worker in workers.items():
        try:
            worker.await_imports(deadline)
            waiting[name] = worker
        except LagunaError as error:
            worker.stop()
            yield name, _failure(name, error)

    for place, (name, worker) in enumerate(waiting.items(), 1):
        say(f"{name} has the card")
        before = _card_bytes(worker.turn)
        try:
            worker.take_turn(time.monotonic() + patience)
            outcome: dict[str, Any] = {"card_bytes": _card_bytes(worker.turn) - before}
        except LagunaError as error:
            outcome = _failure(name, error)
        yield name, worker.turn.figures() | outcome
        worker.stop()
        # Memory that came back while the next one loads would be taken off its weights.
        deadline = time.monotonic() + (_RELEASE_SECONDS if place < len(waiting) else 0)
        while _card_bytes(worker.turn) > before + GIB / 16 and time.monotonic() < deadline:
            time.sleep(0.1)


def say(text: str) -> None:
    print(f"{time.monotonic() - _BEGAN:5.0f} s  {text}", file=sys.stderr, flush=True)


def _failure(name: str, error: LagunaError) -> dict[str, Any]:
    say(f"{name} failed. {error}")
    return {"failure": str(error).splitlines()[0]}


def _card_bytes(turn: Turn) -> int:
    return torch.cuda.device_memory_used(0) if turn.device == "cuda" else 0
