"""Hybrid layers and packed linears without SGLang's runtime, for benchmarks and other engines."""

from __future__ import annotations

import os
from dataclasses import replace
from difflib import get_close_matches

import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.layer import HybridLayer, prepare_layer
from sglang_laguna.ops.linear import PackedLinear, packed_linear, prepare_linear
from sglang_laguna.ops.moe import hybrid_moe
from sglang_laguna.ops.workspace import Workspace

__all__ = ["Workspace", "hybrid_moe", "load_layer", "load_linear", "packed_linear"]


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
    _check_device(device)
    checkpoint = open_checkpoint(model_dir, revision=revision, layers=[index])
    layer = prepare_layer(checkpoint.read_layer(index, placement), device)
    return replace(layer, options=checkpoint.options(index))


def load_linear(
    model_dir: str | os.PathLike[str],
    name: str,
    device: torch.device | str = "cuda",
    revision: str | None = None,
) -> PackedLinear:
    """Read the stored module `name`, a trellis outside the routed experts, for `packed_linear`."""
    _check_device(device)
    checkpoint = open_checkpoint(model_dir, revision=revision, layers=[])
    linears = checkpoint.layout.dense
    if name not in linears:
        nearest = get_close_matches(str(name), linears, n=1, cutoff=0)
        hint = f"The nearest is {nearest[0]}" if nearest else "This checkpoint has none"
        raise LagunaError(
            f"{checkpoint.model_dir}: {name} is not a trellis outside the routed experts. {hint}."
        )
    return prepare_linear(linears[name].read(), device)


def _check_device(device: torch.device | str) -> None:
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise LagunaError('There is no CUDA GPU; pass device="cpu" to run the slow reference.')
