"""NVFP4: 4-bit floats, an E4M3 scale for each 16 of them, and one fp32 scale a matrix."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from sglang_laguna.formats.encodings import NVFP4, Nvfp4

GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Nvfp4Matrix:
    """One `[out, in]` matrix, or a stack of them along leading axes."""

    codes: torch.Tensor  # uint8 [..., out, in / 2], the low nibble first
    scales: torch.Tensor  # float8_e4m3fn [..., out, in / 16]
    multiplier: torch.Tensor  # float32 [...]; compressed-tensors stores its reciprocal

    @property
    def encoding(self) -> Nvfp4:
        return NVFP4

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.codes, self.scales, self.multiplier]

    def __getitem__(self, index: int | slice) -> Nvfp4Matrix:
        return Nvfp4Matrix(self.codes[index], self.scales[index], self.multiplier[index])

    def to(self, device: torch.device | str) -> Nvfp4Matrix:
        return Nvfp4Matrix(
            self.codes.to(device), self.scales.to(device), self.multiplier.to(device)
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weights as `nn.Linear` holds them, `[..., out, in]`."""
        exact = torch.promote_types(dtype, torch.float32)
        groups = decode_e2m1(self.codes, exact).reshape(*self.scales.shape, GROUP)
        unscaled = (groups * self.scales.to(exact)[..., None]).flatten(-2)
        return (unscaled * self.multiplier.to(exact)[..., None, None]).to(dtype)


def decode_e2m1(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """uint8 `[..., n]` to `[..., 2 * n]`."""
    magnitudes = torch.tensor(_MAGNITUDES, dtype=dtype, device=codes.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=-1)
    return pairs[codes.int()].flatten(-2)
