"""The all-NVFP4 layer dequantized to bf16, on PyTorch's grouped GEMM."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice

import torch

from benchmarks.layer.cases import Case
from benchmarks.layer.runners.base import Variant
from benchmarks.layer.runners.grouped import grouped_moe
from sglang_laguna.bench.workload import Batch
from sglang_laguna.formats.experts import LayerWeights


class Bf16Experts:
    def __init__(self, weights: LayerWeights) -> None:
        experts, width, hidden = weights.num_experts, weights.width, weights.hidden
        like = weights.groups[0].up.codes
        w13 = like.new_empty((experts, 2 * width, hidden), dtype=torch.bfloat16)
        w2 = like.new_empty((experts, hidden, width), dtype=torch.bfloat16)
        for slot in range(experts):
            w13[slot, :width], w13[slot, width:], w2[slot] = weights.groups[0].dequantize(slot)
        self._stacks, self._experts = {"w13": w13.mT, "w2": w2.mT}, experts

    def __call__(self, batch: Batch) -> torch.Tensor:
        return grouped_moe(batch, self._gemm, self._experts, skips=False)

    def _gemm(self, stack: str, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return torch._grouped_mm(rows, self._stacks[stack], offs=offsets[1:])


class Bf16:
    def __init__(self, copies: Iterable[LayerWeights], cases: Sequence[Case]) -> None:
        # These experts are over three times as large, so half the copies keep L2 as cold.
        self._copies = [Bf16Experts(weights) for weights in islice(copies, 0, None, 2)]

    def variants(self, case: Case) -> dict[str, Variant]:
        return {"grouped": Variant(self._copies)}
