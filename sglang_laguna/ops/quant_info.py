"""Each tier's weights as the kernels read them. `kernels/binding.cc` follows the fields' order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import Experts, Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.ops import packing

# Packing a few experts at a time keeps its temporaries far below the size of a layer.
_EXPERTS_AT_ONCE = 8


@dataclass(frozen=True)
class PackedTier:
    slots: torch.Tensor  # int32 [num_experts]: where an expert lies in this tier, or -1
    gate_up: torch.Tensor  # uint8 [slot, bytes]
    down: torch.Tensor  # uint8 [slot, bytes]
    multipliers: torch.Tensor  # float32 [slot, (gate, up, down), slice]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(vars(self).values())


@dataclass(frozen=True)
class PackedTail(PackedTier):
    gate_up_in: torch.Tensor  # float16 [slot, (gate, up), slice, hidden]
    gate_up_out: torch.Tensor  # float16 [slot, (gate, up), slice, slice width]
    down_in: torch.Tensor  # float16 [slot, slice, slice width]
    down_out: torch.Tensor  # float16 [slot, slice, hidden]


def pack_hot(experts: Experts[Nvfp4Matrix], num_experts: int, device: torch.device) -> PackedTier:
    def pack(*matrices: Nvfp4Matrix) -> list[torch.Tensor]:
        (gate, up, down), multipliers = zip(*map(packing.pack_nvfp4, matrices), strict=True)
        return [torch.cat([gate, up], dim=1), down, torch.stack(multipliers, dim=1)[..., None]]

    return PackedTier(*_pack_in_groups(experts, num_experts, device, pack))


def pack_tail(experts: Experts[Exl3Matrix], num_experts: int, device: torch.device) -> PackedTail:
    def pack(gate: Exl3Matrix, up: Exl3Matrix, down: Exl3Matrix) -> list[torch.Tensor]:
        normalised = (packing.normalise_input_scales(matrix.suh) for matrix in (gate, up, down))
        suh, multipliers = zip(*normalised, strict=True)
        return [
            packing.pack_trellis(torch.cat([gate.trellis, up.trellis], dim=1)),
            packing.pack_trellis(down.trellis),
            torch.stack(multipliers, dim=1),
            packing.in_staged_order(torch.stack(suh[:2], dim=1)),
            torch.stack([gate.svh, up.svh], dim=1),
            suh[2],
            down.svh,
        ]

    return PackedTail(*_pack_in_groups(experts, num_experts, device, pack))


def _pack_in_groups(
    experts: Experts[Matrix],
    num_experts: int,
    device: torch.device,
    pack: Callable[[Matrix, Matrix, Matrix], list[torch.Tensor]],
) -> list[torch.Tensor]:
    count = len(experts.ids)
    slots = torch.full((num_experts,), -1, dtype=torch.int32, device="cpu")
    slots[list(experts.ids)] = torch.arange(count, dtype=torch.int32, device="cpu")
    stacks: list[torch.Tensor] = []
    for first in range(0, count, _EXPERTS_AT_ONCE):
        group = slice(first, first + _EXPERTS_AT_ONCE)
        parts = pack(*(part[group].to(device) for part in experts.matrices))
        if not stacks:
            stacks = [_empty_like(part, count) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[group] = part
    return [slots.to(device), *stacks]


def _empty_like(stack: torch.Tensor, count: int) -> torch.Tensor:
    return stack.new_empty((count, *stack.shape[1:]))
