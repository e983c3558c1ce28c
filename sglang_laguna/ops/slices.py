"""Which slices each expert of a tier has, and joining those that can be one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import Experts, TailGroup
from sglang_laguna.ops.packing import BLOCK


def join_slices(group: TailGroup) -> TailGroup:
    """One slice an expert, if its slices have equal hidden-side vectors. Else `group` as it is."""
    *front, down = group.matrices
    vectors = (*(matrix.suh for matrix in front), down.svh)
    if group.slices == 1 or not all((vector == vector[:, :1]).all() for vector in vectors):
        return group

    def by_outputs(matrix: Exl3Matrix) -> Exl3Matrix:
        trellis = matrix.trellis.transpose(1, 2).flatten(2, 3)[:, None]
        return replace(matrix, trellis=trellis, suh=matrix.suh[:, :1], svh=_joined(matrix.svh))

    down = replace(down, trellis=_joined(down.trellis), suh=_joined(down.suh), svh=down.svh[:, :1])
    return Experts.of(group.ids, [*map(by_outputs, front), down], group.biases)


def _joined(stack: torch.Tensor) -> torch.Tensor:
    return stack.flatten(1, 2)[:, None]


@dataclass(frozen=True)
class Place:
    """Where a group's experts lie in their tier, as indices that broadcast together."""

    slots: torch.Tensor  # [experts, 1]
    slices: torch.Tensor  # [experts, the group's slices]
    channels: torch.Tensor  # [experts, the group's width]


class SliceTable:
    """Gives each expert a slot, and lines up the slices that it has in any of the groups."""

    def __init__(self, groups: Sequence[Experts[Any]]) -> None:
        # Slots are the order in which experts run, and a change of codec is a change of code.
        # The highest rates take longest, so they do not come last.
        self.groups = sorted(groups, key=lambda it: list(map(str, it.encodings)), reverse=True)
        self._spans: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by id, in slot order
        self._starts: list[list[tuple[int, int]]] = []  # first slice and block, by group and entry
        for group in self.groups:
            blocks = group.width // group.slices // BLOCK
            self._starts.append([self._add(expert, group.slices, blocks) for expert in group.ids])
        self._slots = {expert: slot for slot, expert in enumerate(self._spans)}
        self.slot_count = len(self._slots)
        self.most_slices = max(map(len, self._spans.values()))

    def slots(self, num_experts: int, device: torch.device) -> torch.Tensor:
        slots = [self._slots.get(expert, -1) for expert in range(num_experts)]
        return torch.tensor(slots, dtype=torch.int32, device=device)

    def spans(self, device: torch.device) -> torch.Tensor:
        padded = [own + [(0, 0)] * (self.most_slices - len(own)) for own in self._spans.values()]
        return torch.tensor(padded, dtype=torch.int32, device=device)

    def places(self, device: torch.device) -> Iterator[tuple[Experts[Any], Place]]:
        for group, starts in zip(self.groups, self._starts, strict=True):
            slots = torch.tensor([[self._slots[expert]] for expert in group.ids], device=device)
            first_slice, first_block = torch.tensor(starts, device=device).split(1, dim=1)
            slices = first_slice + torch.arange(group.slices, device=device)
            channels = first_block * BLOCK + torch.arange(group.width, device=device)
            yield group, Place(slots, slices, channels)

    def _add(self, expert: int, slices: int, blocks: int) -> tuple[int, int]:
        own = self._spans[expert]
        start = len(own), sum(own[-1]) if own else 0
        own += [(start[1] + index * blocks, blocks) for index in range(slices)]
        return start
