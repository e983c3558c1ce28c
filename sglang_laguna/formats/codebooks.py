"""Codebooks, which turn a 16-bit trellis state into fp16 weights: three from EXL3, and ours."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

import torch

STATE_BITS = 16
_WHOLE_RATES = (1, 2, 3, 4, 5, 6, 7, 8)
_ALL_RATES = tuple(sorted((*_WHOLE_RATES, 1.5, 2.5, 3.5)))

# What each of a word's four bytes is multiplied by, from the low one.
ByteForm: TypeAlias = tuple[int, int, int, int]


@dataclass(frozen=True, order=True)
class Codebook:
    name: str  # as checkpoints spell it; `kernels/codecs/codebook_NAME.cuh` decodes it
    multiplier: int = field(repr=False)
    addend: int = field(repr=False)
    value_of: Callable[[torch.Tensor], torch.Tensor] = field(repr=False, compare=False)
    rates: tuple[float, ...] = field(repr=False)  # bits a weight
    # Set if each weight is linear in its word's bytes, which integer tensor cores can use.
    slope: float | None = field(default=None, repr=False)
    forms: tuple[ByteForm, ...] = field(default=(), repr=False)

    @property
    def weights_a_state(self) -> int:
        """With two, a ring has states only at odd positions, and each gives the one before too."""
        return len(self.forms) or 1

    def values(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """float16 `[65536]`, by state; `[65536, 2]` if a state gives two weights."""
        return _values(self, torch.device(device))


@cache
def _values(codebook: Codebook, device: torch.device) -> torch.Tensor:
    states = torch.arange(1 << STATE_BITS, dtype=torch.int64, device=device)
    return codebook.value_of((states * codebook.multiplier + codebook.addend) & 0xFFFFFFFF)


def _sum_of_halves(words: torch.Tensor) -> torch.Tensor:
    halves = ((words & 0x8FFF8FFF) ^ 0x3B603B60).to(torch.int32).view(torch.float16).view(-1, 2)
    return halves[:, 0] + halves[:, 1]


def byte_sums(words: torch.Tensor, form: ByteForm = (1, 1, 1, 1)) -> torch.Tensor:
    return (words.to(torch.int32).view(torch.uint8).view(-1, 4) * words.new_tensor(form)).sum(1)


def _sum_of_bytes(words: torch.Tensor) -> torch.Tensor:
    # Exact in fp32, so it is rounded once.
    return ((1024 + byte_sums(words)).float() * MUL1_SLOPE + MUL1_INTERCEPT).half()


def _two_forms(words: torch.Tensor) -> torch.Tensor:
    # Halves below 1024 times a power of two, so fp16 holds them exactly.
    centred = [byte_sums(words, form) - 127.5 * sum(form) for form in PAIR_FORMS]
    return (torch.stack(centred, 1) * PAIR_SLOPE).half()


# The bytes point to four directions 45 degrees apart, so the values fill a nearly round octagon.
# Of a million multipliers, ranked by how evenly the states that leave and that enter a node spread
# over it, the best were tried in the search, and this one left the least error.
PAIR_FORMS: tuple[ByteForm, ...] = ((2, 2, 3, 0), (2, -2, 0, 3))
PAIR_SLOPE = 2.0**-9
# The fp16 numbers with bits 0x1EEE and 0xC931.
MUL1_SLOPE, MUL1_INTERCEPT = 1774 * 2.0**-18, -1329 * 2.0**-7

MCG = Codebook("mcg", 0xCBAC1FED, 0, _sum_of_halves, _WHOLE_RATES)
THREE_INST = Codebook("3inst", 89226354, 64248484, _sum_of_halves, _WHOLE_RATES)
MUL1 = Codebook("mul1", 0x83DCD12D, 0, _sum_of_bytes, _ALL_RATES, MUL1_SLOPE, ((1, 1, 1, 1),))
PAIR = Codebook("pair", 0x49B410F5, 0, _two_forms, (1.5, 2, 2.5, 3, 3.5, 4), PAIR_SLOPE, PAIR_FORMS)

EXL3_CODEBOOKS = (MCG, THREE_INST, MUL1)  # those that other engines read
CODEBOOKS = {codebook.name: codebook for codebook in (*EXL3_CODEBOOKS, PAIR)}
