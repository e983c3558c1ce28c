"""A hybrid layer from existing parts: each exllamav3 path with each NVFP4 kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks.layer.cases import Case
from benchmarks.layer.runners.base import Call, Variant
from benchmarks.layer.runners.exllama import ExllamaTail
from benchmarks.layer.runners.marlin import MarlinExperts
from benchmarks.layer.runners.stacks import hot_slots, look_up
from sglang_laguna.bench.workload import Batch
from sglang_laguna.formats.experts import LayerWeights

# Well below where Humming starts to beat Marlin.
_HUMMING_FROM = 64


class PartsLayer:
    def __init__(self, weights: LayerWeights, cases: Sequence[Case]) -> None:
        self._tail, self._marlin = ExllamaTail(weights), MarlinExperts(weights)
        self._slots = hot_slots(weights, missing=-1)
        self._humming = None
        large = [case for case in cases if case.tokens >= _HUMMING_FROM]
        if large and find_spec("humming"):
            from benchmarks.layer.runners.humming import HummingExperts

            self._humming = HummingExperts(weights, large)

    def calls(self, case: Case) -> dict[str, Call]:
        hots: dict[str, Call] = {"marlin": self._marlin}
        if self._humming and case.tokens >= _HUMMING_FROM:
            hots |= self._humming.calls(case)
        return {
            f"{tail_name} + {hot_name}": partial(self._run, tail, hot)
            for tail_name, tail in self._tail.paths(case).items()
            for hot_name, hot in hots.items()
        }

    def _run(self, tail: Call, hot: Call, batch: Batch) -> torch.Tensor:
        out = hot(Batch(batch.x, batch.weights, look_up(self._slots, batch.ids)))
        return torch.add(out, tail(batch), out=out)


class HybridParts:
    def __init__(self, copies: Iterable[LayerWeights], cases: Sequence[Case]) -> None:
        self._copies = [PartsLayer(weights, cases) for weights in copies]

    def variants(self, case: Case) -> dict[str, Variant]:
        calls = [layer.calls(case) for layer in self._copies]
        return {name: Variant([copy[name] for copy in calls]) for name in calls[0]}
