"""The serving benchmark's two checkpoints: ours, and one with every expert in NVFP4."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import TIERS, Model
from benchmarks.inputs import draw_layer
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.testing.packs import write_experts_only
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.writers import write_hybrid, write_stock

OURS, STOCK = "ours", "stock"


@dataclass(frozen=True)
class TrellisLaguna(RandomLaguna):
    """Its experts are those of one of the layer benchmark's all-trellis tiers."""

    def layer_weights(self, layer: int) -> LayerWeights:
        sizes = Model(self.num_experts, self.top_k, self.hidden, self.width)
        return draw_layer(sizes, TIERS[self.tier], torch.Generator(self.device).manual_seed(layer))


def in_tier(model: RandomLaguna, tier: str) -> RandomLaguna:
    model = replace(model, tier=tier, fused_global_scales=True)
    if TIERS[tier].is_published:
        return model
    return TrellisLaguna(**_fields(model))


def all_hot(model: RandomLaguna) -> RandomLaguna:
    """Its experts are drawn as NVFP4. Rounding the trellises would take long, and time the same."""
    every = dict.fromkeys(model.spec.sparse_layers, (model.num_experts, 3))
    return replace(RandomLaguna(**_fields(model)), tier="TR3", custom=every)


@contextmanager
def writing(model: RandomLaguna, scratch: Path) -> Iterator[None]:
    """Write both in other processes, whose GPU memory is gone before a server measures its own."""
    # Fresh copies, since a model that has cached its spec cannot be pickled.
    write_ours = write_experts_only if isinstance(model, TrellisLaguna) else write_hybrid
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(write_ours, replace(model), scratch / OURS),
            pool.submit(write_stock, all_hot(model), scratch / STOCK),
        ]
        yield
        for job in jobs:
            job.result()


def _fields(model: RandomLaguna) -> dict[str, Any]:
    return {field.name: getattr(model, field.name) for field in fields(model)}
