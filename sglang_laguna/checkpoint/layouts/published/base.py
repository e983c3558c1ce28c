"""The base: an NVFP4 checkpoint, full or compacted, and whether it fits a tier map."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from itertools import product

import torch

from sglang_laguna.checkpoint.layouts.published.tier_map import TierMap
from sglang_laguna.checkpoint.nvfp4_layouts import Nvfp4Layout
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_folder import TensorFolder


def check_base(
    base: TensorFolder,
    spec: ModelSpec,
    flavour: Nvfp4Layout,
    tier_map: TierMap,
    layers: Iterable[int],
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
        for expert, projection, suffix in product(
            sorted(hot), PROJECTIONS, flavour.weight_suffixes
        ):
            base.info(f"{spec.matrix_name(layer, expert, projection)}.{suffix}")
    recorded = tier_map.base_fingerprint
    if recorded is not None and recorded != base_fingerprint(base, spec, flavour, tier_map):
        raise LagunaError(
            f"{base.model_dir}: these weights do not match the tier map's base_fingerprint, "
            "so the tail was made for another model or revision."
        )


def base_fingerprint(
    base: TensorFolder, spec: ModelSpec, flavour: Nvfp4Layout, tier_map: TierMap
) -> str:
    """A digest of samples of each hybrid layer's router and of one of its hot experts.

    It is the same for a full base and a compacted one, in either flavour, however it is sharded.
    """
    digest = hashlib.sha256()
    for layer, plan in sorted(tier_map.layers.items()):
        if spec.router_name(layer) in base:
            digest.update(base.sample(spec.router_name(layer)))
        if plan.hot:
            prefix = spec.matrix_name(layer, min(plan.hot), "down")
            digest.update(base.sample(f"{prefix}.{flavour.codes}"))
    return digest.hexdigest()[:32]


def stock_guard(
    spec: ModelSpec, flavour: Nvfp4Layout, tier_map: TierMap
) -> dict[str, torch.Tensor]:
    """Tensors that keep a compacted base from loading on a stock MoE.

    Most loaders do not notice absent experts and would serve uninitialised memory. None can
    load codes of this shape, while ours skips whatever belongs to a tail expert.
    """
    return {
        f"{spec.matrix_name(layer, min(plan.tail), 'down')}.{flavour.codes}": torch.zeros(
            3, dtype=torch.uint8
        )
        for layer, plan in tier_map.layers.items()
        if plan.tail
    }
