"""Sparse layers that are left to SGLang's own method."""

from __future__ import annotations

from itertools import product

from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS, MODELOPT
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec
from sglang_laguna.storage.tensor_folder import TensorFolder


def check_kept_layer(tensors: TensorFolder, spec: ModelSpec, layer: int) -> None:
    """Stock loaders may not notice absent experts, as when a compacted layer is marked kept."""
    if all(name in tensors for name in spec.stacked_names(layer)):
        return
    first, suffixes = spec.matrix_name(layer, 0, "gate"), ["weight"]
    for naming in (COMPRESSED_TENSORS, MODELOPT):
        if f"{first}.{naming.global_scale}" in tensors:
            suffixes = list(naming.weight_suffixes)
    suffixes += [
        s for s in ("weight_scale", "weight_scale_inv", "scale") if f"{first}.{s}" in tensors
    ]
    for expert, projection, suffix in product(range(spec.experts_in(layer)), PROJECTIONS, suffixes):
        tensors.info(f"{spec.matrix_name(layer, expert, projection)}.{suffix}")
