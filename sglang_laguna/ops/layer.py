"""A layer made ready for its device."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

HotQuantInfo = Experts[Nvfp4Matrix]
TailQuantInfo = Experts[Exl3Matrix]


@dataclass(frozen=True)
class HybridLayer:
    num_experts: int
    hidden: int
    width: int
    device: torch.device
    hot: HotQuantInfo | None
    tail: TailQuantInfo | None

    @property
    def nbytes(self) -> int:
        tiers = [tier for tier in (self.hot, self.tail) if tier]
        parts = [part for tier in tiers for part in (tier.gate, tier.up, tier.down)]
        return sum(tensor.nbytes for part in parts for tensor in vars(part).values())


def prepare_layer(weights: LayerWeights, device: torch.device | str) -> HybridLayer:
    """Check `weights`, which may lie on any device, and copy them to `device`."""
    weights = weights.to(device)
    sizes = weights.num_experts, weights.hidden, weights.width
    return HybridLayer(*sizes, torch.device(device), weights.hot, weights.tail)
