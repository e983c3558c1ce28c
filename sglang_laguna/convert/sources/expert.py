"""One expert as the source stores it, and as plain matrices."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from sglang_laguna.convert.devices import has_room
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.formats.fp8 import Fp8Matrix
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

SourceMatrix = Nvfp4Matrix | Mxfp4Matrix | Fp8Matrix | torch.Tensor
SourceExpert = dict[str, SourceMatrix]  # by projection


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


class DenseExpert(NamedTuple):
    """Matrices of one floating-point type, `[out, in]`."""

    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor

    @classmethod
    def of(
        cls, stored: SourceExpert, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> DenseExpert:
        return cls(*(dense(stored[projection], device, dtype) for projection in cls._fields))

    def weight(self, side: Side) -> torch.Tensor:
        return torch.cat([self.gate, self.up]) if side == Side.FRONT else self.down

    def padded(self) -> DenseExpert:
        """With channels of zeros up to a width that a trellis can hold."""
        extra = -len(self.gate) % ROTATION
        gate, up, down = (pad(m, (0, 0, 0, extra)) for m in (self.gate, self.up, self.down.mT))
        return DenseExpert(gate, up, down.mT) if extra else self

    def project(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = x.to(self.gate.dtype)
        return x @ self.gate.mT, x @ self.up.mT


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
