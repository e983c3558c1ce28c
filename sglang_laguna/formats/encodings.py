"""How a matrix's weights are coded. `str` of an encoding is its name in logs and reports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from sglang_laguna.formats.codebooks import CODEBOOKS, MCG, Codebook


@dataclass(frozen=True)
class Nvfp4:
    bits: ClassVar[float] = 4.5  # with the block scales

    def __str__(self) -> str:
        return "nvfp4"


@dataclass(frozen=True)
class Mxfp4:
    bits: ClassVar[float] = 4.25

    def __str__(self) -> str:
        return "mxfp4"


@dataclass(frozen=True)
class Trellis:
    bits: float
    codebook: Codebook = MCG

    @property
    def exists(self) -> bool:
        return self.bits in self.codebook.rates

    @property
    def step_bits(self) -> float:
        """The new bits of each state that counts; their mean, at mul1's half rates."""
        return self.bits * self.codebook.weights_a_state

    def __str__(self) -> str:
        return f"K{self.bits:g}-{self.codebook.name}"


Encoding: TypeAlias = Nvfp4 | Mxfp4 | Trellis

NVFP4, MXFP4 = Nvfp4(), Mxfp4()
_ALL: list[Encoding] = [
    NVFP4,
    MXFP4,
    *(Trellis(bits, codebook) for codebook in CODEBOOKS.values() for bits in codebook.rates),
]
ENCODINGS = {str(encoding): encoding for encoding in _ALL}
