"""A hybrid checkpoint as a whole: opened, checked, and read a layer at a time."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from sglang_laguna.checkpoint.base import Base
from sglang_laguna.checkpoint.base_checks import check_base, check_hot_scales
from sglang_laguna.checkpoint.hot import hot_expert_bytes, read_hot
from sglang_laguna.checkpoint.hub import Snapshot, local_folder
from sglang_laguna.checkpoint.nvfp4_layouts import Nvfp4Layout, Quantization, read_quantization
from sglang_laguna.checkpoint.settings import TIER, Settings, refuse_unfinished
from sglang_laguna.checkpoint.sharding import WHOLE, Shard
from sglang_laguna.checkpoint.tail import piece_width, slice_count, tail_expert_bytes
from sglang_laguna.checkpoint.tail_reader import LayerTail
from sglang_laguna.checkpoint.tier_map import LayerPlan, TierMap, read_tier_map
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.formats.synthetic import random_layer
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec, model_spec
from sglang_laguna.storage.files import errors_at, read_json


@dataclass(frozen=True)
class Checkpoint:
    model_dir: Path
    config: dict[str, Any]
    spec: ModelSpec
    quantization: Quantization
    tier_map: TierMap
    map_path: Path
    tail_dir: Path
    base: Base | None  # `None` when opened without weights

    @property
    def flavour(self) -> Nvfp4Layout:
        return self.quantization.flavour

    def plan(self, layer: int) -> LayerPlan | None:
        """`None` for a layer that is left to the stock method."""
        if layer in self.tier_map.kept_layers:
            return None
        if layer not in self.tier_map.layers:
            raise LagunaError(f"{self.map_path}: the map has no entry for layer {layer}.")
        return self.tier_map.layers[layer]

    def hybrid_plan(self, layer: int) -> LayerPlan:
        if (plan := self.plan(layer)) is None:
            raise LagunaError(f"{self.map_path}: layer {layer} is a kept layer, not a hybrid one.")
        return plan

    def read_layer(
        self, layer: int, shard: Shard = WHOLE, progress: tqdm | None = None
    ) -> LayerWeights:
        """One rank's share of a layer, on the CPU. Under EP its ids are the rank's local ones."""
        spec = self.spec
        experts, channels = shard.experts(spec.num_experts), shard.channels(spec.width)
        hot, tail = self.read_hot(layer, shard), self.read_tail(layer, shard, progress)
        return LayerWeights(
            len(experts), spec.hidden, len(channels), (hot,) if hot else (), (tail,) if tail else ()
        )

    def read_hot(self, layer: int, shard: Shard) -> Experts[Nvfp4Matrix] | None:
        base, hot = self.require_base(), self.hybrid_plan(layer).hot
        return read_hot(base, self.spec, self.flavour, layer, hot, shard)

    def tail_progress(self, shard: Shard, layers: Collection[int] | None = None) -> tqdm:
        """One bar for these layers' calls of `read_layer`. Only the first rank draws it."""
        plans = map(self.hybrid_plan, self.tier_map.layers if layers is None else layers)
        total = sum(len(shard.owned(plan.tail, self.spec.num_experts)) for plan in plans)
        hidden = total == 0 or shard.tp_rank > 0 or shard.ep_rank > 0
        return tqdm(desc="Loading tail experts", total=total, unit="file", disable=hidden)

    def read_tail(
        self, layer: int, shard: Shard, progress: tqdm | None = None
    ) -> Experts[Exl3Matrix] | None:
        if progress is None:
            return self._tail(layer).read(shard)
        tail = self._tail(layer).read(shard, progress.update)
        if progress.n >= progress.total:
            progress.close()
        return tail

    def dummy_layer(self, layer: int, shard: Shard, device: torch.device | str) -> LayerWeights:
        """Random weights with the sizes and the tiers of the real ones."""
        spec, plan = self.spec, self.hybrid_plan(layer)
        width = len(shard.channels(spec.width))
        hot, tail = (shard.owned(ids, spec.num_experts) for ids in (plan.hot, plan.tail))
        weights = random_layer(
            num_experts=len(hot) + len(tail),
            hot_count=len(hot),
            hidden=spec.hidden,
            width=width,
            bits=plan.bits,
            slices=width // piece_width(spec.width, slice_count(spec.width), shard.tp_size),
            seed=layer,
            device=device,
        )
        return replace(
            weights,
            hot=tuple(replace(group, ids=tuple(hot.values())) for group in weights.hot),
            tail=tuple(replace(group, ids=tuple(tail.values())) for group in weights.tail),
        )

    def check_scales(self, layer: int) -> int:
        """Refuse what loading a layer would, reading only its scales.

        Returns how many of its tail experts are uncalibrated.
        """
        hot = self.hybrid_plan(layer).hot
        check_hot_scales(self.require_base(), self.spec, self.flavour, layer, hot)
        return self._tail(layer).check(scales=True)

    def tail_in_base(self, layer: int) -> list[int]:
        """The tail experts of which the base still has the NVFP4 original."""
        base, scales = self.require_base(), self.flavour.scales
        return [
            expert
            for expert in sorted(self.hybrid_plan(layer).tail)
            if all(
                f"{self.spec.matrix_name(layer, expert, projection)}.{scales}" in base
                for projection in PROJECTIONS
            )
        ]

    def expert_bytes(self, shard: Shard = WHOLE) -> int:
        """The stored bytes of the hybrid layers' experts that one rank holds."""
        return sum(self.layer_bytes(layer, shard) for layer in self.tier_map.layers)

    def layer_bytes(self, layer: int, shard: Shard = WHOLE) -> int:
        spec, plan = self.spec, self.hybrid_plan(layer)
        shard.channels(spec.width)
        hot, tail = (len(shard.owned(ids, spec.num_experts)) for ids in (plan.hot, plan.tail))
        slices = self._tail(layer).slices if tail and self.base else slice_count(spec.width)
        tail_bytes = tail_expert_bytes(spec, plan.bits, slices, shard.tp_size)
        return hot * hot_expert_bytes(spec, shard.tp_size) + tail * tail_bytes

    def require_base(self) -> Base:
        assert self.base is not None, "the checkpoint was opened without weights"
        return self.base

    def _tail(self, layer: int) -> LayerTail:
        self.hybrid_plan(layer)
        return LayerTail(self.tail_dir, self.spec, self.tier_map, layer)


def open_checkpoint(
    model_path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
    weights: bool = True,
    layers: Collection[int] | None = None,
) -> Checkpoint:
    """Open a folder or a hub id, refusing every fault that shows without reading the weights.

    Without `weights`, only the config and the map are needed. `layers` limits the checks of
    tail files and hot tensors to the layers that the caller will read.
    """
    settings = Settings.from_environment()
    model_dir, snapshot = local_folder(model_path), None
    if model_dir is None:
        snapshot = Snapshot.open(str(model_path), revision, cache_dir)
        model_dir = snapshot.folder
    checkpoint = _describe(model_dir, settings)
    if not weights:
        return checkpoint
    spec, tier_map = checkpoint.spec, checkpoint.tier_map
    tails = [checkpoint._tail(layer) for layer in (tier_map.layers if layers is None else layers)]
    if snapshot:
        snapshot.fetch_base()
        if not settings.names_tail:
            snapshot.fetch_folder(checkpoint.tail_dir / tier_map.tier.lower())
    base = Base(model_dir)
    check_base(base, spec, checkpoint.flavour, tier_map, [tail.layer for tail in tails])
    for tail in tails:
        tail.check()
    return replace(checkpoint, base=base)


def _describe(model_dir: Path, settings: Settings) -> Checkpoint:
    refuse_unfinished(model_dir)
    config_path = model_dir / "config.json"
    config = read_json(config_path)
    with errors_at(config_path):
        spec = model_spec(config)
    quantization = read_quantization(model_dir, config)
    if quantization is None:
        raise LagunaError(
            f"{config_path}: there is no quantization_config, but a hybrid checkpoint's base must "
            "be NVFP4; make one with `sglang-laguna convert`."
        )
    map_path, tail_dir = settings.locate(model_dir)
    refuse_unfinished(tail_dir)
    refuse_unfinished(tail_dir.parent)
    tier_map = read_tier_map(map_path, spec)
    if settings.tier not in (None, tier_map.tier):
        raise LagunaError(f"{map_path}: the map is {tier_map.tier}, but {TIER} is {settings.tier}.")
    return Checkpoint(model_dir, config, spec, quantization, tier_map, map_path, tail_dir, None)
