"""A layer in which each expert's matrices are one run of bytes, which may lie anywhere.

Only those bytes move. An expert's vectors and its entries in the tables stay on the device.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeAlias

import torch

from sglang_laguna.formats.experts import Biases, Experts, LayerWeights
from sglang_laguna.ops.layer import HybridLayer, pack_layer, prepare_layer
from sglang_laguna.ops.quant_info import PackedTier
from sglang_laguna.ops.residency.memory import bytes_at

_HOST = torch.device("cpu")
_CODED_FIELDS = ("trellis", "codes", "scales")

Contents: TypeAlias = list[list[torch.Tensor]]  # by expert: its bytes, in pieces, on the host


class MovableLayer:
    """The kernels find a matrix by an offset, so an expert moves when its `entries` of those do."""

    def __init__(
        self, layer: HybridLayer, contents: Contents, entries: torch.Tensor, offsets: torch.Tensor
    ) -> None:
        self.layer, self.entries, self.offsets = layer, entries, offsets
        self.sizes = [sum(map(len, pieces)) for pieces in contents]
        self.addresses = torch.zeros(len(contents), dtype=torch.int64, device=layer.device)
        self._contents = contents
        owners = torch.zeros(len(offsets), dtype=torch.int64, device=_HOST)
        for expert, (first, end) in enumerate(entries.tolist()):
            owners[first:end] = expert
        self._owners = owners

    def write(self, expert: int, target: torch.Tensor) -> None:
        pieces = self._contents[expert]
        for piece, part in zip(pieces, target.split(list(map(len, pieces))), strict=True):
            part.copy_(piece)

    def drop_contents(self) -> None:
        """Once every expert that will be needed has been written somewhere."""
        self._contents = []

    def point(self, addresses: Sequence[int]) -> None:
        new = self.addresses.new_tensor(addresses)
        self.offsets += (new - self.addresses)[self._owners]
        self.addresses.copy_(new)

    def current(self) -> HybridLayer:
        """What `fused_moe` takes."""
        return self.layer


def movable_layer(
    weights: LayerWeights, device: torch.device, scratch: torch.Tensor | None = None
) -> MovableLayer:
    """Its bytes wait in `scratch`, or else in new host memory, until they are written."""
    is_packed = device.type == "cuda"
    return pack_movable(weights, device, scratch) if is_packed else _StoredLayer(weights)


def pack_movable(
    weights: LayerWeights, device: torch.device, scratch: torch.Tensor | None = None
) -> MovableLayer:
    def store(size: int) -> torch.Tensor:
        nonlocal scratch
        if scratch is None:
            return torch.empty(size, dtype=torch.uint8, device=_HOST)
        taken, scratch = scratch.split([size, len(scratch) - size])
        return taken

    layer = pack_layer(weights, device, store)
    tiers = {name: tier for name in ("hot", "tail") if (tier := getattr(layer, name))}
    contents: Contents = [[] for _ in range(layer.num_experts)]
    entries = [(0, 0)] * layer.num_experts
    within: list[int] = []
    for tier in tiers.values():
        experts = list(_packed_experts(tier))
        for slot, expert in sorted((s, e) for e, s in enumerate(tier.slots.tolist()) if s >= 0):
            contents[expert], own = experts[slot]
            entries[expert] = len(within), len(within) + len(own)
            within += own
    # Offsets count from `weights`, and those that follow are for experts at address 0.
    anchor = torch.empty(1, dtype=torch.uint8, device=device)
    offsets = torch.tensor(within, device=device) - anchor.data_ptr()
    parts = offsets.split([tier.offsets.numel() for tier in tiers.values()])
    moved: dict[str, Any] = {
        name: replace(tier, weights=anchor, offsets=part.view_as(tier.offsets))
        for (name, tier), part in zip(tiers.items(), parts, strict=True)
    }
    table = torch.tensor(entries, dtype=torch.int32, device=device)
    return MovableLayer(replace(layer, **moved), contents, table, offsets)


def _packed_experts(tier: PackedTier) -> Iterator[tuple[list[torch.Tensor], list[int]]]:
    """By slot: its slices' bytes, and its offsets as they are when those are joined."""
    is_present = tier.spans[..., 1] > 0
    starts = sorted(tier.offsets.amin(-1)[is_present].tolist())
    ends = dict(pairwise([*starts, len(tier.weights)]))
    for slices, present in zip(tier.offsets.tolist(), is_present.tolist(), strict=True):
        pieces: list[torch.Tensor] = []
        within: list[int] = []
        for offsets, exists in zip(slices, present, strict=True):
            start = min(offsets)
            within += [sum(map(len, pieces)) + it - start if exists else 0 for it in offsets]
            if exists:
                pieces.append(tier.weights[start : ends[start]])
        yield pieces, within


class _StoredLayer(MovableLayer):
    """For the reference, which gets views of the bytes at each expert's address."""

    def __init__(self, weights: LayerWeights) -> None:
        layer = prepare_layer(weights, _HOST)
        contents: Contents = [[] for _ in range(weights.num_experts)]
        for group in weights.groups:
            for index, expert in enumerate(group.ids):
                stacks = (stack for matrix in group.matrices for stack in _coded(matrix).values())
                contents[expert] += [stack[index].flatten().view(torch.uint8) for stack in stacks]
        hot, tail = (tuple(map(_without_codes, tier)) for tier in (weights.hot, weights.tail))
        entries = torch.zeros(weights.num_experts, 2, dtype=torch.int32)
        offsets = torch.zeros(0, dtype=torch.int64)
        super().__init__(replace(layer, hot=hot, tail=tail), contents, entries, offsets)

    def current(self) -> HybridLayer:
        unread = self.addresses.tolist()

        def read(expert: int, like: torch.Tensor) -> torch.Tensor:
            size = like.shape[1:].numel() * like.itemsize
            unread[expert] += size
            return bytes_at(unread[expert] - size, size).view(like.dtype).view(1, *like.shape[1:])

        def alone(group: Experts[Any], index: int, expert: int) -> Experts[Any]:
            own = slice(index, index + 1)
            matrices = [
                replace(it[own], **{name: read(expert, like) for name, like in _coded(it).items()})
                for it in group.matrices
            ]
            biases = group.biases and Biases(*(bias[own] for bias in group.biases))
            return Experts.of([expert], matrices, biases)

        def placed(tier: Any) -> tuple[Experts[Any], ...]:
            members = ((group, *member) for group in tier for member in enumerate(group.ids))
            return tuple(alone(*member) for member in members if unread[member[2]])

        return replace(self.layer, hot=placed(self.layer.hot), tail=placed(self.layer.tail))


def _coded(matrix: Any) -> dict[str, torch.Tensor]:
    return {name: getattr(matrix, name) for name in _CODED_FIELDS if hasattr(matrix, name)}


def _without_codes(group: Experts[Any]) -> Experts[Any]:
    matrices = [
        replace(matrix, **{name: stack[:0].clone() for name, stack in _coded(matrix).items()})
        for matrix in group.matrices
    ]
    return Experts.of(group.ids, matrices, group.biases)
