"""The tensors that SGLang's own loader gets: all but the hybrid layers' experts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, product

import torch

from sglang_laguna.backend.fused_qkv import unfused
from sglang_laguna.backend.kv_scales import is_kv_scale
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.models.needless import is_never_built
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.models.stacks import are_transposed

# For loaders that raise unless a tensor of each expert's projections reached a parameter.
PLACEHOLDER = "hybrid_placeholder"

NamedTensor = tuple[str, torch.Tensor]


def sglang_share(
    checkpoint: Checkpoint, mtp: bool, trellis_weight: Callable[[str], torch.Tensor], mapped: bool
) -> Iterator[NamedTensor]:
    """For the model itself, or for its `mtp` layers. `trellis_weight` takes a module's name."""
    spec, dense = checkpoint.spec, checkpoint.layout.dense

    def is_wanted(name: str) -> bool:
        if is_never_built(spec, name) or (is_kv_scale(name) and not spec.family.loads_kv_scales):
            return False
        return (
            spec.is_draft(name) or spec.layer_of(name) is None if mtp else not spec.is_draft(name)
        )

    def trellises() -> Iterator[NamedTensor]:
        for module, table in checkpoint.layout.rows.items():
            if not table.is_ngram_table and is_wanted(name := f"{module}.weight"):
                yield name, trellis_weight(module)
        for module, matrix in dense.items():
            if is_wanted(name := f"{module}.weight"):
                yield name, trellis_weight(module)
                if (bias := matrix.bias()) is not None:
                    yield f"{module}.bias", bias

    plain = checkpoint.tensors.stream(filter(is_wanted, checkpoint.layout.other_names), mapped)
    for name, tensor in unfused(checkpoint, chain(_unstacked(checkpoint, plain), trellises())):
        if len(parts := spec.source_names(name)) > 1:
            yield from zip(parts, tensor.chunk(len(parts)), strict=True)
        else:
            yield name, tensor
    if spec.family.counts_experts and not mtp:
        nothing = torch.empty(0, dtype=torch.uint8)
        for key in product(checkpoint.layers, range(spec.num_experts), spec.projections):
            yield f"{spec.matrix_name(*key)}.{PLACEHOLDER}", nothing


def in_sglangs_names(spec: ModelSpec, weights: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
    for name, tensor in weights:
        for pattern, replacement in spec.family.renames:
            name = re.sub(pattern, replacement, name)
        yield name, tensor


def _unstacked(checkpoint: Checkpoint, weights: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
    """Most of SGLang's loaders know a kept layer's experts only one by one."""
    spec = checkpoint.spec
    stacks = {
        name: (layer, projections)
        for layer in (*checkpoint.kept_layers, *spec.draft_layers)
        for name, projections in spec.stacks(layer).items()
        if not spec.family.loads_only_stacks
    }
    for name, tensor in weights:
        # Quantized stacks have stacked scales, which only a loader that knows them can cut.
        if name not in stacks or tensor.element_size() == 1:
            yield name, tensor
            continue
        layer, projections = stacks[name]
        is_transposed = are_transposed(spec, layer, lambda it: checkpoint.tensors.info(it).shape)
        for expert, joined in enumerate(tensor.mT if is_transposed else tensor):
            for projection, matrix in zip(projections, joined.chunk(len(projections)), strict=True):
                yield f"{spec.matrix_name(layer, expert, projection)}.weight", matrix
