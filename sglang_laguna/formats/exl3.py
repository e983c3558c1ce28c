"""EXL3: trellis-coded 16 x 16 tiles between two Hadamard rotations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch

from sglang_laguna.formats.codebooks import MCG, STATE_BITS, Codebook
from sglang_laguna.formats.encodings import Trellis

TILE = 16
ROTATION = 128


@dataclass(frozen=True)
class Exl3Matrix:
    """One map `y = x @ W` with `W` of shape `[in, out]`, or a stack of them along leading axes."""

    trellis: torch.Tensor  # int16 [..., in / 16, out / 16, 16 * bits]
    suh: torch.Tensor  # float16 [..., in]
    svh: torch.Tensor  # float16 [..., out]
    codebook: Codebook = MCG

    @property
    def bits(self) -> float:
        return self.trellis.shape[-1] / TILE

    @property
    def encoding(self) -> Trellis:
        return Trellis(self.bits, self.codebook)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.trellis, self.suh, self.svh]

    def __getitem__(self, index: int | slice) -> Exl3Matrix:
        return Exl3Matrix(self.trellis[index], self.suh[index], self.svh[index], self.codebook)

    def to(self, device: torch.device | str) -> Exl3Matrix:
        trellis, suh, svh = (tensor.to(device) for tensor in self.tensors)
        return Exl3Matrix(trellis, suh, svh, self.codebook)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weights as `nn.Linear` holds them, `[..., out, in]`: the transpose of `W`."""
        exact = torch.promote_types(dtype, torch.float32)
        inner = decode_inner(self.trellis, self.codebook)
        weight = rotate(inner.to(exact)) * self.svh.to(exact)[..., None, :]
        return (rotate(weight.mT) * self.suh.to(exact)[..., None, :]).to(dtype)


def rotate(x: torch.Tensor) -> torch.Tensor:
    """Apply the orthonormal 128-point Hadamard transform to each run of 128 last-axis channels."""
    runs = x.reshape(*x.shape[:-1], x.shape[-1] // ROTATION, ROTATION)
    return (runs @ _hadamard(x.device).to(x.dtype)).reshape(x.shape)


def decode_inner(trellis: torch.Tensor, codebook: Codebook = MCG) -> torch.Tensor:
    """The inner matrix `Q`, float16 `[..., in, out]`, exact to the bit."""
    *stack, tile_rows, tile_columns, size = trellis.shape
    first, second, shift = _windows(size, codebook.weights_a_state, trellis.device)
    halves = trellis.int()
    spans = (halves[..., first] << 16) | (halves[..., second] & 0xFFFF)
    tiles = codebook.values(trellis.device)[(spans >> shift) & 0xFFFF]
    if codebook.weights_a_state > 1:  # a state's weights lie one above the other
        tiles = tiles.unflatten(-2, (-1, TILE)).mT
    tiles = tiles.reshape(*stack, tile_rows, tile_columns, TILE, TILE).transpose(-3, -2)
    return tiles.reshape(*stack, tile_rows * TILE, tile_columns * TILE)


@cache
def _windows(
    size: int, weights_a_state: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each cell with a state, row-major: the two int16 that hold it, and its shift in them."""
    cell = torch.arange(TILE * TILE, dtype=torch.int32, device=device)
    row, column = cell // TILE, cell % TILE
    position = 32 * (column % 8) + 8 * (row % 8 // 2) + 4 * (column // 8) + 2 * (row // 8) + row % 2
    position = position[(position + 1) % weights_a_state == 0]
    # At a half rate, odd positions own one bit more than even ones.
    start = ((position + 1) * size // TILE - STATE_BITS) % (TILE * size)
    half = start // 16
    # The ring is read in little-endian 32-bit words, so each pair of int16 is swapped.
    return half ^ 1, ((half + 1) % size) ^ 1, 16 - start % 16


@cache
def _hadamard(device: torch.device) -> torch.Tensor:
    base = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64, device=device)
    matrix = base
    while len(matrix) < ROTATION:
        matrix = torch.kron(base, matrix)
    return matrix / ROTATION**0.5
