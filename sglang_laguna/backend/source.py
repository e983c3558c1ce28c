"""Where one model's hybrid layers come from."""

from __future__ import annotations

import torch
from tqdm import tqdm

from sglang_laguna.backend.residence import Held, Residence
from sglang_laguna.checkpoint.dummy import DummyLayers
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.progress import progress


class ExpertSource:
    def __init__(self, checkpoint: Checkpoint, dummy: bool, residence: Residence) -> None:
        self.checkpoint, self.residence = checkpoint, residence
        self.placements: dict[int, Placement] = {}  # of the layers built here, such as a stage's
        self._dummy = DummyLayers(checkpoint) if dummy else None
        self._progress: tqdm | None = None

    def load(self, index: int, device: torch.device) -> Held:
        return self.residence.hold(index, self.read(index, device), self.placements, device)

    def read(self, index: int, device: torch.device) -> LayerWeights:
        own, placement = self.placements[index], self._share(index)
        if self._dummy:
            return self._dummy.layer(index, placement, device)
        if self._progress is None:
            self._progress = self._bar(hidden=own.tp_rank > 0 or own.ep_rank > 0)
        weights = self.checkpoint.read_layer(index, placement, self._progress.update)
        if self._progress.n >= self._progress.total:
            self._progress.close()
        return weights

    def _share(self, index: int) -> Placement:
        return self.residence.share_to_read(self.placements[index])

    def _bar(self, hidden: bool) -> tqdm:
        layers = (self.checkpoint.groups(index, self._share(index)) for index in self.placements)
        total = sum(len(group.members) for groups in layers for group in groups if not group.is_hot)
        return progress("Loading tail experts", 0 if hidden else total, "expert")
