"""Where one model's hybrid layers come from."""

from __future__ import annotations

from collections.abc import Callable

import torch
from tqdm import tqdm

from sglang_laguna.checkpoint.dummy import DummyLayers
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.layer import HybridLayer, prepare_layer
from sglang_laguna.ops.moe import fused_moe
from sglang_laguna.progress import progress


class ExpertSource:
    def __init__(self, checkpoint: Checkpoint, dummy: bool) -> None:
        self.checkpoint = checkpoint
        self.placements: dict[int, Placement] = {}  # of the layers built here, such as a stage's
        self._dummy = DummyLayers(checkpoint) if dummy else None
        self._progress: tqdm | None = None

    def load(
        self, index: int, device: torch.device
    ) -> tuple[HybridLayer, Callable[..., torch.Tensor]]:
        """A layer, and the function that computes it."""
        return prepare_layer(self.read(index, device), device), fused_moe

    def read(self, index: int, device: torch.device) -> LayerWeights:
        placement = self.placements[index]
        if self._dummy:
            return self._dummy.layer(index, placement, device)
        if self._progress is None:
            self._progress = self._bar(hidden=placement.tp_rank > 0 or placement.ep_rank > 0)
        weights = self.checkpoint.read_layer(index, placement, self._progress.update)
        if self._progress.n >= self._progress.total:
            self._progress.close()
        return weights

    def _bar(self, hidden: bool) -> tqdm:
        layers = (self.checkpoint.groups(*layer) for layer in self.placements.items())
        total = sum(len(group.members) for groups in layers for group in groups if not group.is_hot)
        return progress("Loading tail experts", 0 if hidden else total, "expert")
