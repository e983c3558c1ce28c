"""Loads the linear layers' kernels for a card, and launches them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from sglang_laguna.formats.encodings import Encoding
from sglang_laguna.formats.linear import as_slice
from sglang_laguna.ops.cuda import Card, as_fields, current_stream, load_library
from sglang_laguna.ops.linear_schedule import SPLIT_BLOCKS, LinearSchedule, choose_linear_schedule
from sglang_laguna.ops.packed_parts import PackedParts
from sglang_laguna.ops.packing import BLOCK
from sglang_laguna.ops.settings import wants_portable

_LANE_INPUTS = 4  # a lane loads this many at once
_DECODE_WARPS = 8  # `kDecodeWarps`
_STREAMS = 64


class Arrivals:
    """Counters of finished splits, which a launch leaves at zero. Each stream has its own.

    They are made ahead, since a call may run in a graph's capture or on memory that a graph lends.
    """

    def __init__(self, device: torch.device) -> None:
        shape = _STREAMS, SPLIT_BLOCKS, _DECODE_WARPS
        self._spare = list(torch.zeros(shape, dtype=torch.int32, device=device))
        self._like, self._by_stream = self._spare[0], dict[int, torch.Tensor]()

    def of(self, stream: int) -> torch.Tensor:
        if stream not in self._by_stream:
            # torch captures all graphs on one idle stream, though they may be replayed at once.
            if not self._spare or (self._like.is_cuda and torch.cuda.is_current_stream_capturing()):
                return torch.zeros_like(self._like)
            self._by_stream[stream] = self._spare.pop()
        return self._by_stream[stream]


@dataclass(frozen=True)
class LinearKernels:
    """The library for one card and one set of encodings."""

    module: Any
    card: Card
    encodings: frozenset[Encoding]
    arrivals: Arrivals

    def schedule(
        self, parts: PackedParts, rows: int, deterministic: bool, may_expand: bool
    ) -> LinearSchedule:
        card = replace(self.card, is_hopper=False) if wants_portable() else self.card
        return choose_linear_schedule(parts.shape, rows, card, deterministic, may_expand)

    def multiply(
        self,
        x: torch.Tensor,
        parts: PackedParts,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        deterministic: bool,
    ) -> None:
        """Write the parts' columns of `out`. `x` is their sources, and `bias` the one they hold."""
        schedule = self.schedule(parts, len(x), deterministic, out.dtype == x.dtype)
        if schedule.method == "expanded":
            return self._multiply_expanded(x, parts, bias, out)
        x, first_input = _aligned(x, parts.first_input)
        fields = parts.kernel_fields, _schedule_fields(schedule, self.card)
        size = self.module.scratch_bytes(*fields, schedule.pass_rows)
        stream = current_stream(x.device)
        scratch = x.new_empty(size, dtype=torch.uint8), self.arrivals.of(stream)
        for first in range(0, len(x), schedule.pass_rows):
            rows = slice(first, first + schedule.pass_rows)
            self.module.multiply(x[rows], first_input, out[rows], *scratch, *fields, stream)

    def _multiply_expanded(
        self, x: torch.Tensor, parts: PackedParts, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        widest = max(len(band.targets) for band in parts.bands)
        scratch = x.new_empty(widest, parts.shape.input_blocks * BLOCK)
        for targets, blocks in parts.bands:
            weights, columns = scratch[: len(targets)], as_slice(targets)
            where = targets.start, blocks.start, len(blocks), self.card.multiprocessors
            self.module.expand(weights, *where, parts.kernel_fields, current_stream(x.device))
            fed = weights.narrow(1, parts.first_input, x.shape[1]).T
            if bias is None:
                torch.mm(x, fed, out=out[:, columns])
            else:
                torch.addmm(bias[columns].to(x.dtype), x, fed, out=out[:, columns])


_loaded: dict[torch.device, list[LinearKernels]] = {}
_expected: set[Encoding] = set()


def expect_linear_encodings(encodings: Iterable[Encoding]) -> None:
    """Name a whole model's encodings ahead of its linears, so that one library serves them all."""
    _expected.update(encodings)


def linear_kernels_for(device: torch.device, encodings: frozenset[Encoding]) -> LinearKernels:
    """A library that has these encodings, built or loaded if there is none yet."""
    libraries = _loaded.setdefault(device, [])
    for kernels in libraries:
        if encodings <= kernels.encodings:
            return kernels
    libraries.append(_load(device, frozenset(_expected) if encodings <= _expected else encodings))
    return libraries[-1]


def _load(device: torch.device, encodings: frozenset[Encoding]) -> LinearKernels:
    return LinearKernels(
        *load_library(device, encodings, linears=True), encodings, Arrivals(device)
    )


def _aligned(x: torch.Tensor, first_input: int) -> tuple[torch.Tensor, int]:
    before, after = first_input % _LANE_INPUTS, -(first_input + x.shape[1]) % _LANE_INPUTS
    if before or after:
        return torch.nn.functional.pad(x, (before, after)).contiguous(), first_input - before
    misplaced = x.stride(0) % _LANE_INPUTS or x.data_ptr() % (_LANE_INPUTS * x.element_size())
    if misplaced or x.stride(1) != 1:
        x = x.clone(memory_format=torch.contiguous_format)
    return x, first_input


@lru_cache(maxsize=4096)
def _schedule_fields(schedule: LinearSchedule, card: Card) -> Any:
    return as_fields(asdict(schedule) | asdict(card))
