"""Sparse layers that are left to SGLang's own method."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.tensor_folder import TensorFolder


def check_kept_layer(
    tensors: TensorFolder, spec: ModelSpec, layer: int, names: Iterable[str]
) -> None:
    """Stock loaders may not notice absent experts, as when a compacted layer is marked kept.

    `names` are those of the layer's experts. Each must have whatever another has of a projection.
    """
    if all(name in tensors for name in spec.stacked_names(layer)):
        return
    suffixes: dict[str, set[str]] = {projection: set() for projection in spec.projections}
    for tensor in filter(None, map(spec.parse, names)):
        suffixes[tensor.projection].add(tensor.suffix)
    weights = {it for found in suffixes.values() for it in found if not it.startswith("input_")}
    for expert, projection in product(range(spec.experts_in(layer)), spec.projections):
        for suffix in sorted(weights | suffixes[projection]) or ["weight"]:
            tensors.info(f"{spec.matrix_name(layer, expert, projection)}.{suffix}")
