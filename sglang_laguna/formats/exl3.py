"""EXL3 with the mcg codebook: trellis-coded 16 x 16 tiles between two Hadamard rotations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch

MCG_MULTIPLIER = 0xCBAC1FED
BIT_WIDTHS = (2, 3, 4)
TILE = 16
ROTATION = 128
_STATE_BITS = 16


@dataclass(frozen=True)
class Exl3Matrix:
    """One map `y = x @ W` with `W` of shape `[in, out]`, or a stack of them along leading axes."""

    trellis: torch.Tensor  # int16 [..., in / 16, out / 16, 16 * bits]
    suh: torch.Tensor  # float16 [..., in]
    svh: torch.Tensor  # float16 [..., out]

    @property
    def bits(self) -> int:
        return self.trellis.shape[-1] // TILE

    def __getitem__(self, index: int | slice) -> Exl3Matrix:
        return Exl3Matrix(self.trellis[index], self.suh[index], self.svh[index])

    def to(self, device: torch.device | str) -> Exl3Matrix:
        return Exl3Matrix(self.trellis.to(device), self.suh.to(device), self.svh.to(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weights as `nn.Linear` holds them, `[..., out, in]`: the transpose of `W`."""
        exact = torch.promote_types(dtype, torch.float32)
        weight = rotate(decode_inner(self.trellis).to(exact)) * self.svh.to(exact)[..., None, :]
        return (rotate(weight.mT) * self.suh.to(exact)[..., None, :]).to(dtype)


def rotate(x: torch.Tensor) -> torch.Tensor:
    """Apply the orthonormal 128-point Hadamard transform to each run of 128 last-axis channels."""
    runs = x.reshape(*x.shape[:-1], x.shape[-1] // ROTATION, ROTATION)
    return (runs @ _hadamard(x.device).to(x.dtype)).reshape(x.shape)


def decode_inner(trellis: torch.Tensor) -> torch.Tensor:
    """The inner matrix `Q`, float16 `[..., in, out]`, exact to the bit."""
    *stack, tile_rows, tile_columns, size = trellis.shape
    first, second, shift = _windows(size // TILE, trellis.device)
    halves = trellis.int()
    spans = (halves[..., first] << 16) | (halves[..., second] & 0xFFFF)
    tiles = _codebook(trellis.device)[(spans >> shift) & 0xFFFF]
    tiles = tiles.unflatten(-1, (TILE, TILE)).transpose(-3, -2)
    return tiles.reshape(*stack, tile_rows * TILE, tile_columns * TILE)


@cache
def _windows(bits: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each tile cell, row-major: the two int16 that hold its state, and its shift in them."""
    cell = torch.arange(TILE * TILE, dtype=torch.int32, device=device)
    row, column = cell // TILE, cell % TILE
    position = 32 * (column % 8) + 8 * (row % 8 // 2) + 4 * (column // 8) + 2 * (row // 8) + row % 2
    start = ((position + 1) * bits - _STATE_BITS) % (TILE * TILE * bits)
    half = start // 16
    # The ring is read in little-endian 32-bit words, so each pair of int16 is swapped.
    return half ^ 1, ((half + 1) % (TILE * bits)) ^ 1, 16 - start % 16


@cache
def _codebook(device: torch.device) -> torch.Tensor:
    states = torch.arange(1 << _STATE_BITS, dtype=torch.int64, device=device)
    words = ((states * MCG_MULTIPLIER) & 0x8FFF8FFF) ^ 0x3B603B60
    halves = words.to(torch.int32).view(torch.float16).view(-1, 2)
    return halves[:, 0] + halves[:, 1]


@cache
def _hadamard(device: torch.device) -> torch.Tensor:
    base = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64, device=device)
    matrix = base
    while len(matrix) < ROTATION:
        matrix = torch.kron(base, matrix)
    return matrix / ROTATION**0.5
