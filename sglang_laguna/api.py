"""Hybrid layers without SGLang's runtime, for benchmarks and other engines."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.layer import HybridLayer, prepare_layer
from sglang_laguna.ops.moe import cast_output, fused_moe
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.workspace import Workspace

__all__ = ["Workspace", "hybrid_moe", "load_layer"]


@dataclass(frozen=True)
class LoadedLayer(HybridLayer):
    options: MoeOptions = PLAIN  # its model's activation


def load_layer(
    model_dir: str | os.PathLike[str],
    index: int,
    device: torch.device | str = "cuda",
    tp_rank: int = 0,
    tp_size: int = 1,
) -> HybridLayer:
    """Read one rank's share of the routed experts of layer `index`, ready for `hybrid_moe`."""
    placement = Placement(tp_rank, tp_size)
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise LagunaError('There is no CUDA GPU; pass device="cpu" to run the slow reference.')
    checkpoint = open_checkpoint(model_dir, layers=[index])
    layer = prepare_layer(checkpoint.read_layer(index, placement), device)
    return LoadedLayer(**vars(layer), options=checkpoint.options)


def hybrid_moe(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    layer: HybridLayer,
    workspace: Workspace | None = None,
) -> torch.Tensor:
    """This rank's weighted sum of the routed experts, `[rows, hidden]` in `x`'s dtype."""
    options = layer.options if isinstance(layer, LoadedLayer) else PLAIN
    return cast_output(fused_moe(x, topk_weights, topk_ids, layer, workspace, options), x.dtype)
