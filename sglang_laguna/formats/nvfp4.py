"""NVFP4: 4-bit floats, an E4M3 scale for each 16 of them, and one fp32 scale a matrix."""

from __future__ import annotations

from dataclasses import dataclass

import torch

GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Nvfp4Matrix:
    """One `[out, in]` matrix, or a stack of them along leading axes."""

    codes: torch.Tensor  # uint8 [..., out, in / 2], the low nibble first
    scales: torch.Tensor  # float8_e4m3fn [..., out, in / 16]
    multiplier: torch.Tensor  # float32 [...]; compressed-tensors stores its reciprocal

    def __getitem__(self, index: int | slice) -> Nvfp4Matrix:
        return Nvfp4Matrix(self.codes[index], self.scales[index], self.multiplier[index])

    def to(self, device: torch.device | str) -> Nvfp4Matrix:
        return Nvfp4Matrix(
            self.codes.to(device), self.scales.to(device), self.multiplier.to(device)
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weights as `nn.Linear` holds them, `[..., out, in]`."""
        exact = torch.promote_types(dtype, torch.float32)
        magnitudes = torch.tensor(_MAGNITUDES, dtype=exact, device=self.codes.device)
        values = torch.cat([magnitudes, -magnitudes])
        pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=-1)
        groups = pairs[self.codes.int()].reshape(*self.scales.shape, GROUP)
        unscaled = (groups * self.scales.to(exact)[..., None]).flatten(-2)
        return (unscaled * self.multiplier.to(exact)[..., None, None]).to(dtype)
