"""Whether a base fits a tier map."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

from sglang_laguna.checkpoint.base import Base, base_fingerprint
from sglang_laguna.checkpoint.nvfp4_layouts import Nvfp4Layout
from sglang_laguna.checkpoint.tier_map import TierMap
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec
from sglang_laguna.storage.files import errors_at


def check_base(
    base: Base, spec: ModelSpec, flavour: Nvfp4Layout, tier_map: TierMap, layers: Iterable[int]
) -> None:
    """Check the headers of the hot experts of `layers`, and that nothing else is absent."""
    tails = {layer: set(plan.tail) for layer, plan in tier_map.layers.items()}
    for name in base.absent:
        tensor = spec.parse(name)
        if tensor is None or tensor.expert not in tails.get(tensor.layer, ()):
            base.info(name)  # refuses, naming the tensor or its shard
    hots = {layer: set(tier_map.layers[layer].hot) for layer in layers}
    for name in base.names:
        tensor = spec.parse(name)
        if tensor is not None and tensor.expert in hots.get(tensor.layer, ()):
            prefix = name.removesuffix(f".{tensor.suffix}")
            shape = spec.matrix_shape(tensor.projection)
            with errors_at(base.path(name)):
                flavour.check_layout(prefix, tensor.suffix, base.info(name), shape)
    for layer, hot in hots.items():
        _require(base, spec, layer, sorted(hot), flavour.weight_suffixes)
    for layer in tier_map.kept_layers:
        _check_kept_layer(base, spec, flavour, layer)
    recorded = tier_map.base_fingerprint
    if recorded is not None and recorded != base_fingerprint(base, spec, flavour, tier_map):
        raise LagunaError(
            f"{base.model_dir}: these weights do not match the tier map's base_fingerprint, "
            "so the tail was made for another model or revision."
        )


def check_hot_scales(
    base: Base, spec: ModelSpec, flavour: Nvfp4Layout, layer: int, hot: Iterable[int]
) -> None:
    for expert, projection in product(sorted(hot), PROJECTIONS):
        prefix = spec.matrix_name(layer, expert, projection)
        for suffix, check in (
            (flavour.global_scale, flavour.multiplier),
            (flavour.scales, flavour.check_scales),
        ):
            tensor = base.read(name := f"{prefix}.{suffix}")
            with errors_at(base.path(name)):
                check(prefix, tensor)


def _check_kept_layer(base: Base, spec: ModelSpec, flavour: Nvfp4Layout, layer: int) -> None:
    """Stock loaders may not notice absent experts, as when a compacted layer is marked kept."""
    if all(name in base for name in spec.stacked_names(layer)):
        return
    quantized = f"{spec.matrix_name(layer, 0, 'gate')}.{flavour.global_scale}" in base
    suffixes = flavour.weight_suffixes if quantized else ("weight",)
    _require(base, spec, layer, range(spec.num_experts), suffixes)


def _require(
    base: Base, spec: ModelSpec, layer: int, experts: Iterable[int], suffixes: Iterable[str]
) -> None:
    for expert, projection, suffix in product(experts, PROJECTIONS, suffixes):
        base.info(f"{spec.matrix_name(layer, expert, projection)}.{suffix}")
