"""A hybrid layer from existing parts: each exllamav3 path with each NVFP4 kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks.cases import Case
from benchmarks.inputs import Batch
from benchmarks.runners.base import Call, Variant
from benchmarks.runners.exllama import ExllamaTail
from benchmarks.runners.marlin import MarlinExperts
from benchmarks.runners.stacks import hot_slots, look_up
from sglang_laguna.formats.experts import LayerWeights

# The token counts at which each part is tried. They overlap well past where the best changes.
_COOPERATIVE_UP_TO = 64
_FUSED_FROM, _FUSED_UP_TO = 4, 2048
_RECONSTRUCTED_FROM = 512
_HUMMING_FROM = 64


class PartsLayer:
    def __init__(self, weights: LayerWeights, cases: Sequence[Case]) -> None:
        self._tail, self._marlin = ExllamaTail(weights), MarlinExperts(weights)
        self._slots = hot_slots(weights, missing=-1)
        self._humming = None
        large = [case for case in cases if case.tokens >= _HUMMING_FROM]
        if large and find_spec("humming"):
            from benchmarks.runners.humming import HummingExperts

            self._humming = HummingExperts(weights, large)

    def calls(self, case: Case) -> dict[str, Call]:
        tails: dict[str, Call] = {}
        if case.tokens <= _COOPERATIVE_UP_TO:
            tails["cooperative"] = self._tail.cooperative
        if _FUSED_FROM <= case.tokens <= _FUSED_UP_TO:
            tails["fused"] = self._tail.fused
        if case.tokens >= _RECONSTRUCTED_FROM:
            tails["reconstructed"] = self._tail.reconstructed
        hots: dict[str, Call] = {"marlin": self._marlin}
        if self._humming and case.tokens >= _HUMMING_FROM:
            hots |= self._humming.calls(case)
        return {
            f"{tail_name} + {hot_name}": partial(self._run, tail, hot)
            for tail_name, tail in tails.items()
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
