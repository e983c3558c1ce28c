"""Each tier's groups as the kernels read them. `kernels/host/binding.cc` takes the fields by name.

An expert has a slot in its tier, and there up to `slices` slices, each with its own encodings.
Without a gate, every table has up's entries in gate's place too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import torch

from sglang_laguna.formats.codebooks import MUL1, PAIR
from sglang_laguna.formats.encodings import ENCODINGS, Encoding, Trellis
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.ops.packing import BLOCK, in_staged_order, normalise_input_scales, pack_matrix
from sglang_laguna.ops.slices import SliceTable, join_slices

CODEC_NUMBERS = {encoding: number for number, encoding in enumerate(ENCODINGS.values())}
# Packing a few experts at a time keeps its temporaries far below the size of a layer.
_EXPERTS_AT_ONCE = 8
_LINEAR_BOOKS = {MUL1: 1, PAIR: 2}
_Entry = TypeVar("_Entry")

Store: TypeAlias = Callable[[int], torch.Tensor]  # gives room for so many bytes of matrices


@dataclass(frozen=True)
class PackedTier:
    slots: torch.Tensor  # int32 [num_experts]: -1 if the expert is not in this tier
    weights: torch.Tensor  # uint8 [bytes]
    spans: torch.Tensor  # int32 [slot, slice, (first block of channels, blocks)]
    offsets: torch.Tensor  # int64 [slot, slice, (gate, up, down)], into `weights`
    codecs: torch.Tensor  # int32 [slot, slice, (gate, up, down)]
    multipliers: torch.Tensor  # float32 [slot, slice, (gate, up, down)]
    gate_up_biases: torch.Tensor  # float32 [slot, (gate, up), width], or empty
    down_biases: torch.Tensor  # float32 [slot, hidden], or empty
    slice_blocks: int  # of the widest slice
    paired: bool  # gate and up have one encoding and one input, and their blocks alternate
    gated: bool
    biased: bool

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if torch.is_tensor(value))


@dataclass(frozen=True)
class PackedTail(PackedTier):
    gate_up_in: torch.Tensor  # float16 [vector, hidden], in staged order
    gate_up_out: torch.Tensor  # float16 [slot, (gate, up), width]
    down_in: torch.Tensor  # float16 [slot, width]
    down_out: torch.Tensor  # float16 [vector, hidden]
    input_vectors: torch.Tensor  # int32 [slot, slice, (gate, up)], into `gate_up_in`
    output_vectors: torch.Tensor  # int32 [slot, slice], into `down_out`
    # The linear codebooks among some matrices, as the bits of `LinearBook` in `kernels/call.h`.
    linear_inputs: torch.Tensor  # int32 [vector]
    linear_downs: torch.Tensor  # int32 [slot, slice]
    linear_experts: torch.Tensor  # int32 [slot]
    shared_inputs: bool  # the layer has no more of these vectors than one expert may
    shared_outputs: bool
    any_linear: bool
    any_pair: bool


def pack_hot(weights: LayerWeights, device: torch.device, store: Store) -> PackedTier:
    table = SliceTable(weights.hot)
    return PackedTier(**_pack_matrices(table, weights, device, store, may_pair=True))


def pack_tail(weights: LayerWeights, device: torch.device, store: Store) -> PackedTail:
    table = SliceTable([join_slices(group) for group in weights.tail])
    slices, hidden = (table.slot_count, table.most_slices), weights.stored_hidden
    half: dict[str, Any] = {"dtype": torch.float16, "device": device}
    gate_up_in, down_out = (
        torch.zeros(*slices, 2, hidden, **half),
        torch.zeros(*slices, hidden, **half),
    )
    gate_up_out = torch.zeros(table.slot_count, 2, weights.width, **half)
    down_in = torch.zeros(table.slot_count, weights.width, **half)
    gains = torch.ones(*slices, 3, dtype=torch.float32, device=device)
    linear = torch.zeros(*slices, 3, dtype=torch.int32, device=device)
    for group, place in table.places(device):
        at, channels = (place.slots, place.slices), (place.slots, place.channels)
        for index, matrix in enumerate(_three(group.matrices)):
            suh, gains[*at, index] = normalise_input_scales(matrix.suh.to(device))
            linear[*at, index] = _LINEAR_BOOKS.get(matrix.codebook, 0)
            svh = matrix.svh.to(device)
            if index < 2:
                gate_up_in[*at, index] = in_staged_order(suh)
                gate_up_out[:, index][channels] = svh.flatten(1)
            else:
                down_in[channels], down_out[at] = suh.flatten(1), svh

    present = table.spans(device)[..., 1] > 0
    # A linear codebook reads its inputs in formats of its own, so it shares with no other.
    inputs = torch.cat([gate_up_in, linear[..., :2, None] > 0], dim=-1)
    inputs, input_vectors, shared_inputs = _share(inputs, present[..., None].expand(-1, -1, 2))
    down_out, output_vectors, shared_outputs = _share(down_out, present)
    may_pair = torch.equal(*input_vectors[present].unbind(-1)) and all(
        len(set(group.encodings[:-1])) == 1 for group in table.groups
    )
    matrices = _pack_matrices(table, weights, device, store, may_pair)
    matrices["multipliers"] *= gains
    slots = torch.arange(table.slot_count, device=device)
    return PackedTail(
        **matrices,
        gate_up_in=inputs[:, :-1].contiguous(),
        gate_up_out=gate_up_out,
        down_in=down_in,
        down_out=down_out,
        input_vectors=input_vectors,
        output_vectors=output_vectors,
        linear_inputs=_books_by(input_vectors, linear[..., :2], len(inputs)),
        linear_downs=linear[..., 2].contiguous(),
        linear_experts=_books_by(slots[:, None, None], linear, len(slots)),
        shared_inputs=shared_inputs,
        shared_outputs=shared_outputs,
        any_linear=bool(linear.any()),
        any_pair=bool((linear == _LINEAR_BOOKS[PAIR]).any()),
    )


def is_linear(encoding: Encoding) -> bool:
    return isinstance(encoding, Trellis) and encoding.codebook.slope is not None


def is_pair(encoding: Encoding) -> bool:
    return isinstance(encoding, Trellis) and encoding.codebook == PAIR


def _books_by(owners: torch.Tensor, books: torch.Tensor, count: int) -> torch.Tensor:
    """For each of `count` owners, the bits of all its matrices' books."""
    found = books.new_zeros(count)
    for book in _LINEAR_BOOKS.values():
        found[owners.expand_as(books)[books == book]] |= book
    return found


def _share(vectors: torch.Tensor, present: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """The distinct ones of `[slot, ..., size]` and which each is; or all, if one slot has fewer."""
    rows, left = vectors.flatten(0, -2), present.flatten().clone()
    numbers = torch.zeros_like(left, dtype=torch.int32)
    distinct: list[torch.Tensor] = []
    while left.any():
        if len(distinct) == present[0].numel():
            own = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
            return rows, own.view(present.shape), False
        vector = rows[left.int().argmax()]
        equal = left & (rows.view(torch.int16) == vector.view(torch.int16)).all(-1)
        numbers[equal] = len(distinct)
        distinct.append(vector)
        left &= ~equal
    return torch.stack(distinct), numbers.view(present.shape), True


def _pack_matrices(
    table: SliceTable,
    layer: LayerWeights,
    device: torch.device,
    store: Store,
    may_pair: bool,
) -> dict[str, Any]:
    gated = table.groups[0].gate is not None
    paired = may_pair and gated
    shape = (table.slot_count, table.most_slices, 3)
    offsets = torch.zeros(shape, dtype=torch.int64, device=device)
    codecs = torch.zeros(shape, dtype=torch.int32, device=device)
    multipliers = torch.zeros(shape, dtype=torch.float32, device=device)
    sizes = [_slice_bytes(group, layer.stored_hidden) for group in table.groups]
    totals = [
        len(g.ids) * g.slices * sum(size) for g, size in zip(table.groups, sizes, strict=True)
    ]
    weights = store(sum(totals))

    regions = weights.split(totals)
    for (group, place), size, region in zip(table.places(device), sizes, regions, strict=True):
        stack, at = (len(group.ids), group.slices), (place.slots, place.slices)
        starts = torch.arange(0, len(region), sum(size), device=device).view(*stack, 1)
        within = offsets.new_tensor(_three([0, *accumulate(size[:-1])]))
        offsets[at] = region.storage_offset() - weights.storage_offset() + starts + within
        codecs[at] = codecs.new_tensor([CODEC_NUMBERS[each] for each in _three(group.encodings)])
        for first in range(0, len(group.ids), _EXPERTS_AT_ONCE):
            some = slice(first, first + _EXPERTS_AT_ONCE)
            packed = [pack_matrix(matrix[some].to(device)) for matrix in group.matrices]
            (*front, down), factors = zip(*packed, strict=True)
            parts = [torch.cat(front, dim=-1), down] if paired else [*front, down]
            region.view(*stack, -1)[some] = torch.cat([part.flatten(2) for part in parts], dim=2)
            multipliers[place.slots[some], place.slices[some]] = torch.stack(_three(factors), -1)

    return {
        "slots": table.slots(layer.num_experts, device),
        "weights": weights,
        "spans": table.spans(device),
        "offsets": offsets,
        "codecs": codecs,
        "multipliers": multipliers,
        "slice_blocks": max(group.width // group.slices for group in table.groups) // BLOCK,
        "paired": paired,
        "gated": gated,
        **_pack_biases(table, layer, device),
    }


def _pack_biases(table: SliceTable, layer: LayerWeights, device: torch.device) -> dict[str, Any]:
    biased = table.groups[0].biases is not None
    slots = table.slot_count if biased else 0
    gate_up = torch.zeros(slots, 2, layer.width, dtype=torch.float32, device=device)
    down = gate_up.new_zeros(slots, layer.stored_hidden)
    for group, place in table.places(device):
        if group.biases:
            gate_up.mT[place.slots, place.channels] = group.biases.front.to(device).mT
            down.index_add_(0, place.slots[:, 0], group.biases.down.to(device))
    return {"gate_up_biases": gate_up, "down_biases": down, "biased": biased}


def _three(entries: Sequence[_Entry]) -> list[_Entry]:
    """For gate, up and down, given one for each matrix of an expert."""
    return [entries[0], *entries[-2:]]


def _slice_bytes(group: Experts[Any], hidden: int) -> Sequence[int]:
    count = hidden * group.width // group.slices
    return [int(count * encoding.bits) // 8 for encoding in group.encodings]
