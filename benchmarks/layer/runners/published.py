"""The method of the published hybrid runtime, with Marlin for its Blackwell-only hot kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from benchmarks.layer.cases import Case
from benchmarks.layer.runners.base import Variant
from benchmarks.layer.runners.exllama import ExllamaTail
from benchmarks.layer.runners.marlin import MarlinExperts
from benchmarks.layer.runners.stacks import hot_slots, look_up
from sglang_laguna.bench.workload import Batch
from sglang_laguna.formats.experts import LayerWeights


class PublishedLayer:
    def __init__(self, weights: LayerWeights) -> None:
        self._hot, self._tail = MarlinExperts(weights), ExllamaTail(weights)
        self._slots = hot_slots(weights, missing=0)
        self._is_hot = (hot_slots(weights, missing=-1) >= 0).float()

    def __call__(self, batch: Batch) -> torch.Tensor:
        # Tail routes stay in the hot batch, on expert 0 at weight zero.
        weights = batch.weights * look_up(self._is_hot, batch.ids)
        hot = self._hot(Batch(batch.x, weights, look_up(self._slots, batch.ids)))
        return torch.add(hot, self._tail.published(batch), out=hot)


class Published:
    def __init__(self, copies: Iterable[LayerWeights], cases: Sequence[Case]) -> None:
        self._copies = [PublishedLayer(weights) for weights in copies]

    def variants(self, case: Case) -> dict[str, Variant]:
        return {"chunked": Variant(self._copies)}
