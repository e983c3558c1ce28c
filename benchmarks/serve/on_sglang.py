"""A model on SGLang's engine, which is its server without the HTTP front."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from benchmarks.serve.scheduler import run_scheduler
from benchmarks.serve.timing import Prompts, draw_prompts
from benchmarks.serve.turn import Turn
from sglang_laguna.backend import OFFLOAD_FLAG
from sglang_laguna.units import GIB

_GREEDY = {"temperature": 0, "ignore_eos": True}
# Tokens between a request's reports. Reading one for every token could slow the client down.
_REPORT_EVERY = 4


class SglangServer:
    def __init__(self, turn: Turn) -> None:
        class WaitingEngine(Engine):
            run_scheduler_process_func = staticmethod(partial(run_scheduler, turn))

        load_plugins()  # which add our backend to the flag's choices
        arguments = ["--model-path", str(turn.model), *turn.arguments]
        self._turn, self._engine = turn, WaitingEngine(server_args=prepare_server_args(arguments))
        self._engine.freeze_gc()  # as `sglang serve` does
        (state,) = self._engine.get_server_info()["internal_states"]
        self.weight_bytes = round(state["memory_usage"]["weight"] * GIB)
        if OFFLOAD_FLAG in turn.arguments:
            self._engine.collective_rpc("watch_misses")

    def generate(self, prompts: Prompts, new_tokens: int) -> Iterator[tuple[int, int]]:
        for report in self._send(prompts, new_tokens, stream=True):
            yield report["index"], report["meta_info"]["completion_tokens"]

    def look_inside(self) -> None:
        if OFFLOAD_FLAG in self._turn.arguments:
            self._engine.collective_rpc("record_misses")
        self._count_experts()
        if self._turn.profile:
            self._profile()

    def _count_experts(self) -> None:
        """Recording the routes of a graph would slow every step. So the text of a timed batch is
        written again and read back as prompts, which run outside the graphs.
        """
        workload = self._turn.workload
        prompts = draw_prompts(workload.routed_requests, workload.prompt_tokens, self._turn.vocab)
        answers = self._send(prompts, workload.output_tokens)
        self._engine.collective_rpc("watch_routes")
        self._send([p + a["output_ids"] for p, a in zip(prompts, answers, strict=True)], 1)
        self._engine.collective_rpc("record_routes")

    def _profile(self) -> None:
        workload = self._turn.workload
        prompts = draw_prompts(1, workload.prompt_tokens, self._turn.vocab)
        self._engine.collective_rpc("profile_decoding")
        self._send(prompts, workload.output_tokens)

    def _send(self, prompts: Prompts, new_tokens: int, stream: bool = False) -> Any:
        sampling = _GREEDY | {"max_new_tokens": new_tokens, "stream_interval": _REPORT_EVERY}
        return self._engine.generate(input_ids=prompts, sampling_params=sampling, stream=stream)
