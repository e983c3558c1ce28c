"""The hybrid layer in plain torch: the oracle of the tests, and the CPU path."""

from __future__ import annotations

import torch

from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.options import PLAIN, MoeOptions


def reference_moe(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: LayerWeights,
    options: MoeOptions = PLAIN,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Compute the layer in `dtype`, on the device that holds the inputs and the weights."""
    rows, top_k = topk_ids.shape
    terms = x.new_zeros((rows, top_k, weights.hidden), dtype=dtype)
    live = topk_weights != 0
    for group in weights.groups:
        for slot, expert in enumerate(group.ids):
            row, choice = torch.nonzero((topk_ids == expert) & live, as_tuple=True)
            if len(row) > 0:
                weight = topk_weights[row, choice].to(dtype)[:, None]
                matrices = group.dequantize(slot, dtype)
                terms[row, choice] += _expert(x[row].to(dtype), weight, *matrices, options)
    return (terms if options.no_combine else terms.sum(1)) * options.routed_scale


def _expert(
    x: torch.Tensor,
    weight: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    options: MoeOptions,
) -> torch.Tensor:
    if options.weight_on_input:
        x = x * weight
    gated, lifted = x @ gate.mT, x @ up.mT
    if (limit := options.swiglu_limit) is not None:
        gated, lifted = gated.clamp(max=limit), lifted.clamp(-limit, limit)
    gated = gated * torch.sigmoid(options.gate_sharpness * gated)
    out = (gated * (lifted + options.up_offset)) @ down.mT
    return out if options.weight_on_input else out * weight
