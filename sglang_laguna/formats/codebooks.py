"""EXL3's codebooks, each a function from a 16-bit trellis state to an fp16 value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch

STATE_BITS = 16
_WHOLE_RATES = (1, 2, 3, 4, 5, 6, 7, 8)
_ALL_RATES = tuple(sorted((*_WHOLE_RATES, 1.5, 2.5, 3.5)))


@dataclass(frozen=True, order=True)
class Codebook:
    name: str  # as checkpoints spell it; `kernels/codecs/codebook_NAME.cuh` decodes it
    multiplier: int = field(repr=False)
    addend: int = field(repr=False)
    value_of: Callable[[torch.Tensor], torch.Tensor] = field(repr=False, compare=False)
    rates: tuple[float, ...] = field(repr=False)  # bits a weight
    # Set if a value is linear in `byte_sums` of its word, which integer tensor cores can use.
    slope: float | None = field(default=None, repr=False)

    def values(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """float16 `[65536]`, by state."""
        return _values(self, torch.device(device))


@cache
def _values(codebook: Codebook, device: torch.device) -> torch.Tensor:
    states = torch.arange(1 << STATE_BITS, dtype=torch.int64, device=device)
    return codebook.value_of((states * codebook.multiplier + codebook.addend) & 0xFFFFFFFF)


def _sum_of_halves(words: torch.Tensor) -> torch.Tensor:
    halves = ((words & 0x8FFF8FFF) ^ 0x3B603B60).to(torch.int32).view(torch.float16).view(-1, 2)
    return halves[:, 0] + halves[:, 1]


def byte_sums(words: torch.Tensor) -> torch.Tensor:
    return words.to(torch.int32).view(torch.uint8).view(-1, 4).sum(1)


def _sum_of_bytes(words: torch.Tensor) -> torch.Tensor:
    # Exact in fp32, so it is rounded once.
    return ((1024 + byte_sums(words)).float() * MUL1_SLOPE + MUL1_INTERCEPT).half()


# The fp16 numbers with bits 0x1EEE and 0xC931.
MUL1_SLOPE, MUL1_INTERCEPT = 1774 * 2.0**-18, -1329 * 2.0**-7

MCG = Codebook("mcg", 0xCBAC1FED, 0, _sum_of_halves, _WHOLE_RATES)
THREE_INST = Codebook("3inst", 89226354, 64248484, _sum_of_halves, _WHOLE_RATES)
MUL1 = Codebook("mul1", 0x83DCD12D, 0, _sum_of_bytes, _ALL_RATES, MUL1_SLOPE)

CODEBOOKS = {codebook.name: codebook for codebook in (MCG, THREE_INST, MUL1)}
