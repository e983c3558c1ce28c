"""A layer made ready for its device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.ops.checks import check_weights
from sglang_laguna.ops.quant_info import PackedTail, PackedTier, pack_hot, pack_tail

# Packed for the kernels on a GPU; as stored on the CPU, where the reference runs.
HotQuantInfo: TypeAlias = PackedTier | Experts[Nvfp4Matrix]
TailQuantInfo: TypeAlias = PackedTail | Experts[Exl3Matrix]


@dataclass(frozen=True)
class HybridLayer:
    num_experts: int
    hidden: int
    width: int
    device: torch.device
    hot: HotQuantInfo | None
    tail: TailQuantInfo | None
    slices: int
    bits: int | None  # of the tail

    @property
    def is_packed(self) -> bool:
        return isinstance(self.hot or self.tail, PackedTier)

    @property
    def nbytes(self) -> int:
        tiers = [tier for tier in (self.hot, self.tail) if tier]
        return sum(tensor.nbytes for tier in tiers for tensor in tier.tensors)


def prepare_layer(weights: LayerWeights, device: torch.device | str) -> HybridLayer:
    """Check `weights`, which may lie on any device, and copy them to `device`."""
    device = _resolve(device)
    if device.type == "cuda":
        return pack_layer(weights, device)
    layer = _without_experts(weights, device)
    weights = weights.to(device)
    return replace(layer, hot=weights.hot, tail=weights.tail)


def pack_layer(weights: LayerWeights, device: torch.device) -> HybridLayer:
    layer = _without_experts(weights, device)
    hot = pack_hot(weights.hot, weights.num_experts, device) if weights.hot else None
    tail = pack_tail(weights.tail, weights.num_experts, device) if weights.tail else None
    return replace(layer, hot=hot, tail=tail)


def _without_experts(weights: LayerWeights, device: torch.device) -> HybridLayer:
    check_weights(weights)
    tail = weights.tail
    slices, bits = (tail.gate.trellis.shape[1], tail.gate.bits) if tail else (1, None)
    sizes = weights.num_experts, weights.hidden, weights.width
    return HybridLayer(*sizes, device, None, None, slices, bits)


def _resolve(name: torch.device | str) -> torch.device:
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise LagunaError(f"Device {device} is not available: use an NVIDIA GPU, or the CPU.")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
