"""A linear layer made of stored matrices, and how it is cut for a rank or fused with others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import ROTATION, TILE, Exl3Matrix

DROPPED = -1
# Decoding takes some 30 bytes a weight, so a head is decoded a few outputs at a time.
_WEIGHTS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class TrellisPart:
    """A rotation mixes a run of 128 channels, so a cut keeps whole runs and masks the rest."""

    matrix: Exl3Matrix
    sources: range  # the columns of `x` that it reads
    targets: torch.Tensor  # int32 [out]: each output's column of the result, or `DROPPED`
    first_input: int = 0  # the channel that the first source feeds; unfed channels are zero
    factor: float = 1.0  # multiplies its results

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [*self.matrix.tensors, self.targets]

    def to(self, device: torch.device | str) -> TrellisPart:
        return replace(self, matrix=self.matrix.to(device), targets=self.targets.to(device))

    def compact(self) -> TrellisPart:
        trellis, suh, svh, targets = map(_own, self.tensors)
        matrix = Exl3Matrix(trellis, suh, svh, self.matrix.codebook)
        return replace(self, matrix=matrix, targets=targets)

    def moved(self, outputs: int, inputs: int) -> TrellisPart:
        targets = torch.where(self.targets == DROPPED, DROPPED, self.targets + outputs)
        return replace(self, sources=_shifted(self.sources, inputs), targets=targets)

    def cut(self, outputs: range, inputs: range) -> TrellisPart | None:
        kept = (self.targets >= outputs.start) & (self.targets < outputs.stop)
        sources = _overlap(self.sources, inputs)
        if not (sources and kept.any()):
            return None
        first_input = self.first_input + sources.start - self.sources.start
        channels = kept.nonzero()
        ins = _whole_runs(first_input, first_input + len(sources))
        outs = _whole_runs(int(channels[0]), int(channels[-1]) + 1)
        return TrellisPart(
            _submatrix(self.matrix, ins, outs),
            _shifted(sources, -inputs.start),
            torch.where(kept, self.targets - outputs.start, DROPPED)[outs],
            first_input - ins.start,
            self.factor,
        )

    def pieces(self, dtype: torch.dtype) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Some columns of the result at a time, and their weights `[columns, sources]`."""
        inputs = len(self.matrix.suh)
        fed = slice(self.first_input, self.first_input + len(self.sources))
        step = max(1, _WEIGHTS_AT_ONCE // (inputs * ROTATION)) * ROTATION
        for first in range(0, len(self.targets), step):
            outs = slice(first, first + step)
            targets = self.targets[outs]
            with _full_precision():
                weight = _submatrix(self.matrix, slice(0, inputs), outs).dequantize(dtype)
            kept = targets != DROPPED
            yield targets[kept].long(), weight[kept, fed] * self.factor


@dataclass(frozen=True)
class PlainPart:
    """Weights that were never quantized, in a module whose other parts were."""

    weight: torch.Tensor  # [targets, sources]
    sources: range
    targets: range

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.weight]

    def to(self, device: torch.device | str) -> PlainPart:
        return replace(self, weight=self.weight.to(device))

    def compact(self) -> PlainPart:
        return replace(self, weight=_own(self.weight))

    def moved(self, outputs: int, inputs: int) -> PlainPart:
        sources, targets = _shifted(self.sources, inputs), _shifted(self.targets, outputs)
        return PlainPart(self.weight, sources, targets)

    def cut(self, outputs: range, inputs: range) -> PlainPart | None:
        targets, sources = _overlap(self.targets, outputs), _overlap(self.sources, inputs)
        if not (targets and sources):
            return None
        rows = as_slice(_shifted(targets, -self.targets.start))
        columns = as_slice(_shifted(sources, -self.sources.start))
        part = PlainPart(self.weight[rows, columns], sources, targets)
        return part.moved(-outputs.start, -inputs.start)

    def pieces(self, dtype: torch.dtype) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        targets = torch.arange(self.targets.start, self.targets.stop, device=self.weight.device)
        yield targets, self.weight.to(dtype)


LinearPart: TypeAlias = TrellisPart | PlainPart


@dataclass(frozen=True)
class LinearWeights:
    """`y = x @ W + bias`. The parts' products add, and a column that none reaches is zero."""

    outputs: int
    inputs: int
    parts: tuple[LinearPart, ...]
    bias: torch.Tensor | None = None  # [outputs]

    @property
    def encodings(self) -> frozenset[Trellis]:
        return frozenset(p.matrix.encoding for p in self.parts if isinstance(p, TrellisPart))

    @property
    def nbytes(self) -> int:
        bias = 0 if self.bias is None else self.bias.nbytes
        return bias + sum(tensor.nbytes for part in self.parts for tensor in part.tensors)

    def to(self, device: torch.device | str) -> LinearWeights:
        bias = None if self.bias is None else self.bias.to(device)
        return replace(self, parts=tuple(part.to(device) for part in self.parts), bias=bias)

    def compact(self) -> LinearWeights:
        """Without views, which would keep the whole of a matrix that was cut."""
        return replace(self, parts=tuple(part.compact() for part in self.parts))

    def cut(self, outputs: range | None = None, inputs: range | None = None) -> LinearWeights:
        """Views of these consecutive channels. Those past the end are padding, of zero weight.

        A cut of the inputs keeps the bias, which only one of the cuts may add.
        """
        outputs = range(self.outputs) if outputs is None else outputs
        inputs = range(self.inputs) if inputs is None else inputs
        parts = tuple(filter(None, (part.cut(outputs, inputs) for part in self.parts)))
        if (bias := self.bias) is not None:
            bias = bias[as_slice(outputs)]
            bias = torch.nn.functional.pad(bias, (0, len(outputs) - len(bias)))
        return LinearWeights(len(outputs), len(inputs), parts, bias)

    def dequantize(
        self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> torch.Tensor:
        """The weight as `nn.Linear` holds it, `[outputs, inputs]`."""
        weight = torch.zeros(self.outputs, self.inputs, dtype=dtype, device=device)
        for part in self.parts:
            for targets, piece in part.to(device).pieces(torch.promote_types(dtype, torch.float32)):
                weight[:, as_slice(part.sources)].index_add_(0, targets, piece.to(dtype))
        return weight


def trellis_linear(
    matrix: Exl3Matrix, kept: torch.Tensor | int, inputs: int, factor: float = 1.0
) -> LinearWeights:
    """`kept` lists the outputs that are no padding, in the result's order, or counts them."""
    device = matrix.svh.device
    kept = torch.arange(kept, device=device) if isinstance(kept, int) else kept.to(device)
    targets = torch.full_like(matrix.svh, DROPPED, dtype=torch.int32)
    targets[kept] = torch.arange(len(kept), dtype=torch.int32, device=device)
    return LinearWeights(
        len(kept), inputs, (TrellisPart(matrix, range(inputs), targets, 0, factor),)
    )


def plain_linear(weight: torch.Tensor) -> LinearWeights:
    outputs, inputs = weight.shape
    return LinearWeights(outputs, inputs, (PlainPart(weight, range(inputs), range(outputs)),))


def join_outputs(linears: Sequence[LinearWeights]) -> LinearWeights:
    """One layer whose result is theirs side by side, as in a fused module."""
    inputs = _common_size({linear.inputs for linear in linears}, "inputs")
    *starts, outputs = accumulate((linear.outputs for linear in linears), initial=0)
    placed = list(zip(linears, starts, strict=True))
    parts = tuple(part.moved(start, 0) for linear, start in placed for part in linear.parts)
    biases = [
        torch.nn.functional.pad(linear.bias, (start, outputs - start - linear.outputs))
        for linear, start in placed
        if linear.bias is not None
    ]
    return LinearWeights(outputs, inputs, parts, _total(biases))


def join_inputs(linears: Sequence[LinearWeights]) -> LinearWeights:
    """One layer that reads their inputs side by side, and adds their results."""
    outputs = _common_size({linear.outputs for linear in linears}, "outputs")
    *starts, inputs = accumulate((linear.inputs for linear in linears), initial=0)
    placed = zip(linears, starts, strict=True)
    parts = tuple(part.moved(0, start) for linear, start in placed for part in linear.parts)
    biases = [linear.bias for linear in linears if linear.bias is not None]
    return LinearWeights(outputs, inputs, parts, _total(biases))


def as_slice(channels: range) -> slice:
    return slice(channels.start, channels.stop)


def _own(tensor: torch.Tensor) -> torch.Tensor:
    whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor if whole else tensor.clone(memory_format=torch.contiguous_format)


def _total(biases: list[torch.Tensor]) -> torch.Tensor | None:
    return torch.stack([bias.float() for bias in biases]).sum(0) if biases else None


def _common_size(sizes: set[int], side: str) -> int:
    if len(sizes) != 1:
        raise LagunaError(f"Matrices with {sorted(sizes)} {side} cannot form one linear layer.")
    return min(sizes)


def _submatrix(matrix: Exl3Matrix, inputs: slice, outputs: slice) -> Exl3Matrix:
    rows, columns = (slice(side.start // TILE, side.stop // TILE) for side in (inputs, outputs))
    trellis = matrix.trellis[rows, columns]
    return Exl3Matrix(trellis, matrix.suh[inputs], matrix.svh[outputs], matrix.codebook)


def _whole_runs(start: int, stop: int) -> slice:
    return slice(start - start % ROTATION, stop + -stop % ROTATION)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _shifted(channels: range, by: int) -> range:
    return range(channels.start + by, channels.stop + by)


@contextmanager
def _full_precision() -> Iterator[None]:
    """SGLang turns TF32 on for some models, which would add its error to the decoded weights."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
