"""One expert as the source stores it, and as plain matrices."""

from __future__ import annotations

from typing import NamedTuple

import torch

from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

StoredMatrix = Nvfp4Matrix | torch.Tensor
StoredExpert = dict[str, StoredMatrix]  # by projection


class DenseExpert(NamedTuple):
    """fp32 matrices, `[out, in]`."""

    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor

    @classmethod
    def of(cls, stored: StoredExpert, device: torch.device) -> DenseExpert:
        return cls(*(dense(stored[projection], device) for projection in cls._fields))

    def activation(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.silu(x @ self.gate.mT) * (x @ self.up.mT)


def dense(matrix: StoredMatrix, device: torch.device) -> torch.Tensor:
    moved = matrix.to(device)
    return moved.dequantize() if isinstance(moved, Nvfp4Matrix) else moved.float()
