"""One expert as the source stores it, and as plain matrices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch.nn.functional import linear, pad

from sglang_laguna.convert.devices import has_room
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.formats.fp8 import Fp8Matrix
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.models.spec import PROJECTIONS

SourceMatrix = Nvfp4Matrix | Mxfp4Matrix | Fp8Matrix | torch.Tensor
SourceExpert = dict[str, SourceMatrix]  # by projection, or by its `bias_key`


class Side(StrEnum):
    """An expert is encoded as two matrices: gate above up, which see the same inputs, and down."""

    FRONT = "front"
    DOWN = "down"

    @property
    def projections(self) -> tuple[str, ...]:
        return ("gate", "up") if self == Side.FRONT else ("down",)

    @property
    def matrices(self) -> int:
        return len(self.projections)

    def by_hidden(self, weight: torch.Tensor) -> torch.Tensor:
        """`[out, in]` with the hidden channels last."""
        return weight if self == Side.FRONT else weight.mT

    def inputs_and_outputs(
        self, hidden: torch.Tensor, intermediate: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return (hidden, intermediate) if self == Side.FRONT else (intermediate, hidden)


def bias_key(projection: str) -> str:
    return f"{projection}_bias"


@dataclass(frozen=True)
class DenseExpert:
    """Matrices of one floating-point type, `[out, in]`. It iterates over those that it has."""

    gate: torch.Tensor | None
    up: torch.Tensor
    down: torch.Tensor
    biases: tuple[torch.Tensor, ...] = ()  # one for each matrix, or none

    @classmethod
    def of(
        cls, stored: SourceExpert, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> DenseExpert:
        def read(keys: Iterable[str]) -> list[torch.Tensor]:
            return [dense(stored[key], device, dtype) for key in keys if key in stored]

        return cls.of_matrices(read(PROJECTIONS), read(map(bias_key, PROJECTIONS)))

    @classmethod
    def of_matrices(
        cls, matrices: Iterable[torch.Tensor], biases: Iterable[torch.Tensor] = ()
    ) -> DenseExpert:
        *gate, up, down = matrices
        return cls(gate[0] if gate else None, up, down, tuple(biases))

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter((*self.front, self.down))

    @property
    def front(self) -> tuple[torch.Tensor, ...]:
        return (self.up,) if self.gate is None else (self.gate, self.up)

    def to(self, dtype: torch.dtype) -> DenseExpert:
        return self.of_matrices(*([it.to(dtype) for it in part] for part in (self, self.biases)))

    def weight(self, side: Side) -> torch.Tensor:
        return torch.cat(self.front) if side == Side.FRONT else self.down

    def padded(self) -> DenseExpert:
        """With channels of zeros up to a width that a trellis can hold."""
        if not (extra := -len(self.up) % ROTATION):
            return self
        front = (pad(matrix, (0, 0, 0, extra)) for matrix in self.front)
        biases = *(pad(bias, (0, extra)) for bias in self.biases[:-1]), *self.biases[-1:]
        return self.of_matrices([*front, pad(self.down, (0, extra))], biases)

    def project(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, biases = x.to(self.up.dtype), self.biases or (None, None)
        return tuple(linear(x, *pair) for pair in zip(self.front, biases, strict=False))

    def finish(self, activation: torch.Tensor) -> torch.Tensor:
        return linear(activation, self.down, self.biases[-1] if self.biases else None)


class DecodedExperts(Sequence[DenseExpert]):
    """A layer in its stored type, which decodes an expert each time that it is asked for one."""

    def __init__(
        self, stored: list[SourceExpert], device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        size = sum(stored_bytes(matrix) for expert in stored for matrix in expert.values())
        if has_room(device, size):
            stored = [{name: m.to(device) for name, m in expert.items()} for expert in stored]
        self._stored, self._device, self._dtype = stored, device, dtype

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: Any) -> Any:
        return DenseExpert.of(self._stored[index], self._device, self._dtype)


def dense(
    matrix: SourceMatrix, device: torch.device, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    moved = matrix.to(device)
    return moved.to(dtype) if isinstance(moved, torch.Tensor) else moved.dequantize(dtype)


def stored_bytes(matrix: SourceMatrix) -> int:
    tensors = [matrix] if isinstance(matrix, torch.Tensor) else matrix.tensors
    return sum(tensor.nbytes for tensor in tensors)
