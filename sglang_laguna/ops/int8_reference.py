"""The rounding of `LAGUNA_HYBRID_ACTIVATIONS=int8`, in plain torch."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import torch

from sglang_laguna.formats.codebooks import MUL1, PAIR_SLOPE, Codebook, byte_sums
from sglang_laguna.formats.exl3 import Exl3Matrix, decode_inner, rotate

# A row in which one channel has more than this share of the energy stays in fp16 on all its routes.
MASSIVE_SHARE = 0.25
_PEAK = 127


def is_massive(x: torch.Tensor) -> torch.Tensor:
    squares = x.float().square()
    return squares.amax(-1) > MASSIVE_SHARE * squares.sum(-1)


def int8_linear(x: torch.Tensor, matrix: Exl3Matrix) -> torch.Tensor:
    """`x @ W` with both rounded to int8 after the rotation, and one scale for each row of `x`."""
    slope = matrix.codebook.slope
    if slope is None:
        return x @ matrix.dequantize(x.dtype).mT
    rotated = rotate(x * matrix.suh.to(x.dtype))
    unit = rotated.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny) / _PEAK
    sums = (rotated / unit).round() @ decode_inner(matrix.trellis, in_int8(matrix.codebook)).to(x)
    # The kernels store these as fp16. That would not show, but for the next rounding that it flips.
    mantissa, exponent = torch.frexp(sums)
    stored = torch.ldexp(mantissa.half().to(x.dtype), exponent)
    return rotate(stored) * matrix.svh.to(x.dtype) * (unit * _weight_step(matrix.codebook) * slope)


def _weight_step(codebook: Codebook) -> int:
    return 4 * codebook.weights_a_state


@cache
def in_int8(codebook: Codebook) -> Codebook:
    """A linear codebook's sums of bytes, centred and rounded to whole steps."""
    step = _weight_step(codebook)

    def rounded(words: torch.Tensor) -> torch.Tensor:
        if codebook == MUL1:
            return ((byte_sums(words) - 509) // step).half()
        return (codebook.value_of(words).float() / (step * PAIR_SLOPE)).round().half()

    return replace(codebook, name=f"{codebook.name} in int8", value_of=rounded)
