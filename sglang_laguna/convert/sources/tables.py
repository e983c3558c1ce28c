"""An embedding that stays on the disk: an n-gram table can be larger than all the rest."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from sglang_laguna.convert.sources.matrices import check_weight
from sglang_laguna.storage.tensor_folder import TensorFolder


class MappedTable(nn.Module):
    """Its rows are those of `names`, one after another. In FP8, each of them has one scale."""

    def __init__(self, tensors: TensorFolder, names: Sequence[str]) -> None:
        super().__init__()
        self._tensors, self._names = tensors, names
        self._scales = [check_weight(tensors, name) for name in names]
        self.weight = torch.empty(0)  # the model asks which device the ids must go to

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        out = torch.zeros(*ids.shape, self._tensors.info(self._names[0]).shape[1])
        for name, scale in zip(self._names, self._scales, strict=True):
            table = self._tensors.mapped(name)
            held = (ids >= 0) & (ids < len(table))
            out[held] = table[ids[held]].float() * (
                self._tensors.read(scale).item() if scale else 1
            )
            ids = ids - len(table)
        return out
