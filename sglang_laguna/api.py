"""Hybrid layers without SGLang's runtime, for benchmarks and other engines."""

from __future__ import annotations

import os
from dataclasses import replace

import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.layer import HybridLayer, prepare_layer
from sglang_laguna.ops.moe import hybrid_moe
from sglang_laguna.ops.workspace import Workspace

__all__ = ["Workspace", "hybrid_moe", "load_layer"]


def load_layer(
    model_dir: str | os.PathLike[str],
    index: int,
    device: torch.device | str = "cuda",
    tp_rank: int = 0,
    tp_size: int = 1,
    revision: str | None = None,
) -> HybridLayer:
    """Read one rank's share of the routed experts of layer `index`, ready for `hybrid_moe`."""
    placement = Placement(tp_rank, tp_size)
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise LagunaError('There is no CUDA GPU; pass device="cpu" to run the slow reference.')
    checkpoint = open_checkpoint(model_dir, revision=revision, layers=[index])
    layer = prepare_layer(checkpoint.read_layer(index, placement), device)
    return replace(layer, options=checkpoint.options)
