"""exllamav3's row format, for tables whose rows are looked up one at a time.

A row is one or more rings. A ring is an fp16 scale, and then `bits` for each value, counted from
the lowest bit of its first int16. A value's mul1 state has its own bits lowest, and above them
those of the values before it, round the ring.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from sglang_laguna.formats.codebooks import MUL1, STATE_BITS
from sglang_laguna.formats.exl3 import rotate

RATES = range(1, 9)
GROUP = 256  # the values of a ring that is rotated
MAX_RING = 4096  # values
_WORD_BITS = 16


@dataclass(frozen=True)
class TokenRows:
    """A ring for each 256 channels, which a Hadamard rotation and signs turn into them."""

    bits: int
    width: int
    signs: torch.Tensor  # float16 [rings, 256]

    def to(self, device: torch.device | str) -> TokenRows:
        return replace(self, signs=self.signs.to(device))

    def decode(self, codes: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """From int16 `[rows, words]` to float32 `[rows, width]`."""
        rings = _ring_values(codes.unflatten(1, (len(self.signs), -1)), self.bits)
        low, high = rotate(rings).chunk(2, -1)
        channels = torch.cat([low + high, low - high], -1) * 0.5**0.5 * self.signs
        return channels.flatten(1)[:, : self.width]


@dataclass(frozen=True)
class NgramRows:
    """One ring, to which the bias of the row's hash head is added."""

    bits: int
    bias: torch.Tensor  # float16 [heads, width]
    starts: torch.Tensor  # int64 [heads], the first row of each

    @property
    def width(self) -> int:
        return self.bias.shape[1]

    def to(self, device: torch.device | str) -> NgramRows:
        return replace(self, bias=self.bias.to(device), starts=self.starts.to(device))

    def decode(self, codes: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """`ids` are the numbers that these rows have in the whole table."""
        heads = torch.searchsorted(self.starts, ids, right=True) - 1
        return _ring_values(codes, self.bits) + self.bias[heads]


RowCode: TypeAlias = TokenRows | NgramRows


def ring_words(values: int, bits: int) -> float:
    """No such ring exists unless this is whole."""
    return 1 + values * bits / _WORD_BITS


def _ring_values(rings: torch.Tensor, bits: int) -> torch.Tensor:
    words = rings[..., 1:].int() & 0xFFFF
    spans = words | words.roll(-1, -1) << _WORD_BITS
    first = torch.arange(0, words.shape[-1] * _WORD_BITS, bits, device=rings.device)
    own = spans[..., first // _WORD_BITS] >> (first % _WORD_BITS).int() & (1 << bits) - 1
    states = torch.zeros_like(own)
    for back, shift in enumerate(range(0, STATE_BITS, bits)):
        states |= own.roll(back, -1) << shift
    scales = rings[..., :1].view(torch.float16).float()
    return MUL1.values(rings.device)[states % (1 << STATE_BITS)] * scales
