"""MXFP4: 4-bit floats, and a power of two for each 32 of them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from sglang_laguna.formats.encodings import MXFP4, Mxfp4
from sglang_laguna.formats.nvfp4 import decode_e2m1

GROUP = 32
EXPONENT_BIAS = 127
NAN_SCALE = 255


@dataclass(frozen=True)
class Mxfp4Matrix:
    """One `[out, in]` matrix, or a stack of them along leading axes."""

    codes: torch.Tensor  # uint8 [..., out, in / 2], the low nibble first
    scales: torch.Tensor  # uint8 [..., out, in / 32], the bits of E8M0

    @property
    def encoding(self) -> Mxfp4:
        return MXFP4

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.codes, self.scales]

    def __getitem__(self, index: int | slice) -> Mxfp4Matrix:
        return Mxfp4Matrix(self.codes[index], self.scales[index])

    def to(self, device: torch.device | str) -> Mxfp4Matrix:
        return Mxfp4Matrix(self.codes.to(device), self.scales.to(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weights as `nn.Linear` holds them, `[..., out, in]`."""
        exact = torch.promote_types(dtype, torch.float32)
        groups = decode_e2m1(self.codes, exact).reshape(*self.scales.shape, GROUP)
        scales = self.scales.view(torch.float8_e8m0fnu).to(exact)
        return (groups * scales[..., None]).flatten(-2).to(dtype)
