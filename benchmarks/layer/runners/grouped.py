"""A MoE layer round two grouped GEMMs, with SGLang's kernels for everything between."""

from __future__ import annotations

from collections.abc import Callable

import torch
from sglang.kernels.ops.activation.activation import silu_and_mul
from sglang.kernels.ops.moe.ep_moe_kernels import moe_permute, moe_unpermute

from sglang_laguna.bench.workload import Batch

# (stack "w13" or "w2", rows sorted by expert, each expert's first row and the end) -> products
GroupedGemm = Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor]


def grouped_moe(batch: Batch, gemm: GroupedGemm, experts: int, skips: bool) -> torch.Tensor:
    """With `skips`, ids may be -1."""
    rows, places, offsets = moe_permute(batch.x, batch.ids, experts, is_ep=skips)
    products = gemm("w2", silu_and_mul(gemm("w13", rows, offsets)), offsets)
    out: torch.Tensor = moe_unpermute(products, places, batch.ids, batch.weights)
    return out
