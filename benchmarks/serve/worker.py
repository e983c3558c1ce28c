"""The process of one server. It records each figure as it comes, so that a fault loses no other."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator
from statistics import median
from typing import Protocol

from benchmarks.serve.timing import Prompts, decode_rates, first_token_times
from benchmarks.serve.turn import Turn


class Server(Protocol):
    weight_bytes: int

    def generate(self, prompts: Prompts, new_tokens: int) -> Iterator[tuple[int, int]]: ...

    def look_inside(self) -> None:
        """Record what only this engine can tell. Nothing is timed afterwards."""


def measure(server: Server, turn: Turn) -> None:
    turn.record(weight_bytes=server.weight_bytes)
    spans = {}
    for requests in turn.workload.requests:
        spans[str(requests)] = decode_rates(server.generate, turn.workload, requests, turn.vocab)
        medians = {count: median(rates) for count, rates in spans.items()}
        turn.record(tokens_per_second=medians, spans=spans)
    times = first_token_times(server.generate, turn.workload, turn.vocab)
    turn.record(first_token_ms=median(times), first_tokens_ms=times)
    server.look_inside()


def main() -> None:
    turn: Turn = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_benchmark, args=(os.dup(0),), daemon=True).start()
    server: Server
    if turn.engine == "exllamav3":
        from benchmarks.serve.on_exllama import ExllamaServer

        server = ExllamaServer(turn)
    else:
        from benchmarks.serve.on_sglang import SglangServer

        server = SglangServer(turn)
    measure(server, turn)
    turn.finish()
    threading.Event().wait()  # while the benchmark reads how much of the card is in use


def _end_with_the_benchmark(pipe: int) -> None:
    """The pipe closes even if the benchmark is killed, which must not leave the card taken."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
