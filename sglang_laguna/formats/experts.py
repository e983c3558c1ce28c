"""The experts of one MoE layer, in the byte order that checkpoints store."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

Matrix = TypeVar("Matrix", Nvfp4Matrix, Exl3Matrix)


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    """The experts of one tier. Entry `i` of each stack belongs to the router's id `ids[i]`.

    NVFP4 stacks lead with `[experts]`. EXL3 stacks lead with `[experts, slices]`: a slice is a
    whole expert on its share of the intermediate channels, and the slices' outputs add.
    """

    ids: tuple[int, ...]
    gate: Matrix
    up: Matrix
    down: Matrix

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [
            tensor for part in (self.gate, self.up, self.down) for tensor in vars(part).values()
        ]

    def to(self, device: torch.device | str) -> Experts[Matrix]:
        return Experts(self.ids, self.gate.to(device), self.up.to(device), self.down.to(device))

    def dequantize(
        self, slot: int, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gate and up `[width, hidden]` and down `[hidden, width]`, with any slices joined."""
        gate, up, down = (part[slot].dequantize(dtype) for part in (self.gate, self.up, self.down))
        if gate.dim() == 2:
            return gate, up, down
        return gate.flatten(0, 1), up.flatten(0, 1), down.transpose(0, 1).flatten(1)


@dataclass(frozen=True)
class LayerWeights:
    """One rank's share of a layer. An empty tier is `None`; an id in neither tier adds nothing."""

    num_experts: int
    hidden: int
    width: int  # this rank's intermediate channels, over all slices
    hot: Experts[Nvfp4Matrix] | None
    tail: Experts[Exl3Matrix] | None

    def to(self, device: torch.device | str) -> LayerWeights:
        hot = self.hot.to(device) if self.hot else None
        tail = self.tail.to(device) if self.tail else None
        return LayerWeights(self.num_experts, self.hidden, self.width, hot, tail)
