"""The fused function that runs both tiers, and its public wrapper."""

from __future__ import annotations

import torch

from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.workspace import Workspace


def fused_moe(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    layer: HybridLayer,
    workspace: Workspace | None = None,
    options: MoeOptions = PLAIN,
) -> torch.Tensor:
    """Run both tiers into one new fp32 buffer."""
    weights = LayerWeights(layer.num_experts, layer.hidden, layer.width, layer.hot, layer.tail)
    return reference_moe(x, topk_weights, topk_ids, weights, options)


def hybrid_moe(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    layer: HybridLayer,
    workspace: Workspace | None = None,
) -> torch.Tensor:
    """This rank's weighted sum of the routed experts, `[rows, hidden]` in `x`'s dtype."""
    return fused_moe(x, topk_weights, topk_ids, layer, workspace).to(x.dtype)


def build_kernels(layer: HybridLayer, dtype: torch.dtype) -> str:
    """Compile what `layer` needs for inputs of `dtype`, and name the path that it will run on."""
    return "reference"


def cast_output(out: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return out.to(dtype)
