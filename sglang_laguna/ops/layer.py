"""A layer made ready for its device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch

from sglang_laguna.formats.encodings import Encoding, Trellis
from sglang_laguna.formats.experts import HotGroup, LayerWeights, TailGroup, padded
from sglang_laguna.ops.checks import check_weights, resolve_device
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.quant_info import (
    PackedTail,
    PackedTier,
    Store,
    is_linear,
    is_pair,
    pack_hot,
    pack_tail,
)

# Packed for the kernels on a GPU; as stored on the CPU, where the reference runs. Empty is `()`.
HotQuantInfo: TypeAlias = PackedTier | tuple[HotGroup, ...]
TailQuantInfo: TypeAlias = PackedTail | tuple[TailGroup, ...]


@dataclass(frozen=True)
class HybridLayer:
    num_experts: int
    hidden: int  # the model's
    width: int
    device: torch.device
    hot: HotQuantInfo
    tail: TailQuantInfo
    encodings: frozenset[Encoding]
    options: MoeOptions = PLAIN  # the model's activation, which `hybrid_moe` applies

    @property
    def is_packed(self) -> bool:
        return isinstance(self.hot or self.tail, PackedTier)

    @property
    def nbytes(self) -> int:
        return sum(
            sum(tensor.nbytes for group in tier for tensor in group.tensors)
            if isinstance(tier, tuple)
            else tier.nbytes
            for tier in (self.hot, self.tail)
        )

    @cached_property
    def stored_hidden(self) -> int:
        return padded(self.hidden)

    @cached_property
    def any_linear(self) -> bool:
        return any(map(is_linear, self.encodings))

    @cached_property
    def any_pair(self) -> bool:
        return any(map(is_pair, self.encodings))

    @cached_property
    def several_rates(self) -> bool:
        return sum(isinstance(each, Trellis) for each in self.encodings) > 1

    @cached_property
    def kernel_fields(self) -> Any:
        """A packed layer as the kernels' binding takes it, converted once."""
        import tvm_ffi  # here, so that the CPU path works without it

        hot, tail = (vars(tier) if tier else {} for tier in (self.hot, self.tail))
        sizes = {"num_experts": self.num_experts, "hidden": self.stored_hidden, "width": self.width}
        return tvm_ffi.convert({**sizes, "hot": hot, "tail": tail})


def prepare_layer(weights: LayerWeights, device: torch.device | str) -> HybridLayer:
    """Check `weights`, which may lie on any device, and copy them to `device`."""
    device = resolve_device(device)
    if device.type == "cuda":
        return pack_layer(weights, device)
    check_weights(weights)
    weights = weights.to(device)
    return _layer(weights, device, weights.hot, weights.tail)


def pack_layer(
    weights: LayerWeights, device: torch.device, store: Store | None = None
) -> HybridLayer:
    """With a `store`, the matrices' bytes go there, and the caller must place them."""
    check_weights(weights)
    places = device, store or partial(torch.empty, dtype=torch.uint8, device=device)
    hot = pack_hot(weights, *places) if weights.hot else ()
    return _layer(weights, device, hot, pack_tail(weights, *places) if weights.tail else ())


def _layer(
    weights: LayerWeights, device: torch.device, hot: HotQuantInfo, tail: TailQuantInfo
) -> HybridLayer:
    sizes = weights.num_experts, weights.hidden, weights.width
    return HybridLayer(*sizes, device, hot, tail, weights.encodings)
