"""Trellises as the linear kernels read them. `kernels/linear/binding.cc` takes the fields."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from sglang_laguna.formats.exl3 import TILE, Exl3Matrix
from sglang_laguna.formats.linear import DROPPED, TrellisPart
from sglang_laguna.ops.linear_schedule import SCRATCH_BYTES, LinearShape
from sglang_laguna.ops.packing import BLOCK, STEP, pack_trellis, trellis_multiplier
from sglang_laguna.ops.quant_info import CODEC_NUMBERS, is_linear

MAX_PARTS = 8  # `Linear::kMaxParts`
# Packing copies its input twice, so a head is packed a few blocks at a time.
_BLOCKS_AT_ONCE = 32


class Band(NamedTuple):
    """Consecutive columns of the result whose decoded weights fit in the scratch."""

    targets: range
    blocks: range  # of outputs, which hold those columns


@dataclass(frozen=True)
class PackedParts:
    """Matrices that read the same inputs and write different columns: one launch's work."""

    sources: range
    first_input: int
    shape: LinearShape
    bands: tuple[Band, ...]
    parts: tuple[
        dict[str, Any], ...
    ]  # `weights`: uint8 [block, step, bytes]; `codec`; `multiplier`
    suh: torch.Tensor  # float16 [part, in]
    svh: torch.Tensor  # float32 [out], through all parts, with their factors
    targets: torch.Tensor  # int32 [out]
    bias: torch.Tensor  # float32 [out], or empty

    @property
    def nbytes(self) -> int:
        vectors = (self.suh, self.svh, self.targets, self.bias)
        return sum(tensor.nbytes for tensor in (*vectors, *(it["weights"] for it in self.parts)))

    @cached_property
    def kernel_fields(self) -> Any:
        import tvm_ffi  # here, so that the CPU path works without it

        names = ("parts", "suh", "svh", "targets", "bias")
        fields = {name: getattr(self, name) for name in names}
        return tvm_ffi.convert(fields | {"end_target": self.bands[-1].targets.stop})


def pack_parts(
    parts: Sequence[TrellisPart], bias: torch.Tensor | None, device: torch.device
) -> PackedParts:
    """`bias` is by column of the result."""
    suh = torch.stack([part.matrix.suh.to(device) for part in parts])
    svh = torch.cat([part.matrix.svh.to(device).float() * part.factor for part in parts])
    targets = torch.cat([part.targets.cpu() for part in parts])
    by_output = svh[:0] if bias is None else bias.cpu().float()[targets.clamp(min=0)]
    blocks = tuple(len(part.targets) // BLOCK for part in parts)
    encodings = [part.matrix.encoding for part in parts]
    bits = max(encoding.bits for encoding in encodings)
    return PackedParts(
        parts[0].sources,
        parts[0].first_input,
        LinearShape(blocks, suh.shape[1] // BLOCK, bits, all(map(is_linear, encodings))),
        tuple(_bands(targets, suh.shape[1])),
        tuple(_pack_matrix(part.matrix, device) for part in parts),
        suh,
        svh,
        targets.to(device),
        by_output.to(device),
    )


def _pack_matrix(matrix: Exl3Matrix, device: torch.device) -> dict[str, Any]:
    step_bytes = int(BLOCK * STEP * matrix.bits) // 8
    shape = len(matrix.svh) // BLOCK, len(matrix.suh) // STEP, step_bytes
    weights = torch.empty(shape, dtype=torch.uint8, device=device)
    trellises = matrix.trellis.split(_BLOCKS_AT_ONCE * BLOCK // TILE, dim=1)
    for some, trellis in zip(weights.split(_BLOCKS_AT_ONCE), trellises, strict=True):
        some.copy_(pack_trellis(trellis.to(device)[None, None]).view_as(some))
    codec, multiplier = CODEC_NUMBERS[matrix.encoding], trellis_multiplier(matrix.codebook)
    return {"weights": weights, "codec": codec, "multiplier": multiplier}


def _bands(targets: torch.Tensor, inputs: int) -> Iterator[Band]:
    columns, outputs = targets.sort()
    columns, blocks = columns[columns != DROPPED], outputs[columns != DROPPED] // BLOCK
    breaks = ((columns.diff() > 1).nonzero().flatten() + 1).tolist()
    most = max(1, SCRATCH_BYTES // (2 * inputs * BLOCK)) * BLOCK
    for start, stop in pairwise([0, *breaks, len(columns)]):
        # Even widths, since a narrow last band would be a poor GEMM.
        count = -((start - stop) // most)
        width = -((start - stop) // (count * BLOCK)) * BLOCK
        for first in range(start, stop, width):
            held, column = blocks[first : min(first + width, stop)], int(columns[first])
            yield Band(range(column, column + len(held)), range(held.min(), held.max() + 1))
