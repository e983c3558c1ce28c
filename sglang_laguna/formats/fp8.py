"""FP8 weights, with one scale for the matrix, for each output channel or for each block."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from sglang_laguna.errors import LagunaError

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Fp8Matrix:
    codes: torch.Tensor  # [out, in]
    row_scales: torch.Tensor  # float32 [out, blocks], which multiply

    @classmethod
    def of(cls, codes: torch.Tensor, scales: torch.Tensor) -> Fp8Matrix:
        """`scales` as any maker stores them. In uint8 they are exponents."""
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1)
        if not scales.isfinite().all():
            raise LagunaError("its scales hold NaN or infinity.")
        _block(codes.shape[1], scales.shape[1])
        rows = scales.repeat_interleave(_block(len(codes), len(scales)), 0)
        return cls(codes, rows[: len(codes)])

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.codes, self.row_scales]

    def to(self, device: torch.device | str) -> Fp8Matrix:
        return Fp8Matrix(self.codes.to(device), self.row_scales.to(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        inputs = self.codes.shape[1]
        scales = self.row_scales.repeat_interleave(_block(inputs, self.row_scales.shape[1]), 1)
        return (self.codes.float() * scales[:, :inputs]).to(dtype)


def _block(channels: int, count: int) -> int:
    """Blocks are a power of two long and the last may be short, so their count gives their size."""
    if count == 1:
        return channels
    for size in (1 << power for power in range(channels.bit_length())):
        if -(-channels // size) == count:
            return size
    raise LagunaError(f"{count} scales fit no blocks of its {channels} channels.")
