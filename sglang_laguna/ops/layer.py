"""A layer made ready for its device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import NVFP4, Trellis
from sglang_laguna.formats.experts import HotGroup, LayerWeights, TailGroup
from sglang_laguna.ops.checks import check_weights
from sglang_laguna.ops.quant_info import PackedTail, PackedTier, pack_hot, pack_tail

# Packed for the kernels on a GPU; as stored on the CPU, where the reference runs.
HotQuantInfo: TypeAlias = PackedTier | tuple[HotGroup, ...]
TailQuantInfo: TypeAlias = PackedTail | tuple[TailGroup, ...]

_BUILT = {NVFP4, Trellis(2), Trellis(3), Trellis(4)}


@dataclass(frozen=True)
class HybridLayer:
    num_experts: int
    hidden: int
    width: int
    device: torch.device
    hot: HotQuantInfo
    tail: TailQuantInfo
    slices: int
    bits: int | None  # of the tail

    @property
    def is_packed(self) -> bool:
        return isinstance(self.hot or self.tail, PackedTier)

    @property
    def nbytes(self) -> int:
        tiers = [tier if isinstance(tier, tuple) else (tier,) for tier in (self.hot, self.tail)]
        return sum(tensor.nbytes for tier in tiers for group in tier for tensor in group.tensors)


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
    if len(weights.tail) > 1 or len(weights.hot) > 1 or not weights.encodings <= _BUILT:
        raise LagunaError("The kernels take one NVFP4 group and one of mcg at 2, 3 or 4 bits.")
    hot = pack_hot(weights.groups[0], weights.num_experts, device) if weights.hot else ()
    tail = pack_tail(weights.tail[0], weights.num_experts, device) if weights.tail else ()
    return replace(layer, hot=hot, tail=tail)


def _without_experts(weights: LayerWeights, device: torch.device) -> HybridLayer:
    check_weights(weights)
    tail = weights.tail
    slices, bits = (tail[0].slices, int(tail[0].gate.bits)) if tail else (1, None)
    sizes = weights.num_experts, weights.hidden, weights.width
    return HybridLayer(*sizes, device, (), (), slices, bits)


def _resolve(name: torch.device | str) -> torch.device:
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise LagunaError(f"Device {device} is not available: use an NVIDIA GPU, or the CPU.")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
