"""From the checkpoint's byte order to the kernels', which `kernels/layout.h` describes.

No value changes: powers of two move into the multiplier.
"""

from __future__ import annotations

from functools import cache

import torch

from sglang_laguna.formats import mxfp4
from sglang_laguna.formats.codebooks import Codebook
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

BLOCK = 128
STEP = 64
# Where a code's sign and its three magnitude bits go in a half word, for each operand register.
_CODE_SHIFTS = ((15, 9), (12, 6), (14, 3), (13, 0))
_LINEAR_GAIN = 2.0**-7  # `kLinearGain`


def pack_matrix(
    matrix: Nvfp4Matrix | Mxfp4Matrix | Exl3Matrix,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A group's stack to uint8 `[experts, slices, blocks, bytes]`.

    Also gives float32 `[experts, slices]`: what the kernels' decoded values must be multiplied by.
    """
    if isinstance(matrix, Exl3Matrix):
        stack, multiplier = matrix.trellis.shape[:2], trellis_multiplier(matrix.codebook)
        multipliers = matrix.trellis.new_full(stack, multiplier, dtype=torch.float32)
        return pack_trellis(matrix.trellis), multipliers
    if isinstance(matrix, Nvfp4Matrix):
        scales, multipliers = matrix.scales.float(), matrix.multiplier.float()
    else:
        scales, multipliers = _relative_scales(matrix)
    packed, gains = _pack_fp4(matrix.codes, scales)
    return packed[:, None], (multipliers * gains)[:, None]


def trellis_multiplier(codebook: Codebook) -> float:
    if codebook.slope is None:
        return 1.0
    return codebook.slope * codebook.weights_a_state / _LINEAR_GAIN


def normalise_input_scales(suh: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Bring each vector's peak into [1/2, 1), so that scaled inputs keep fp16's precision."""
    gain = _power_of_two_below(1.0, suh.abs().amax(-1).float())
    return (suh.float() * gain[..., None]).half(), 1 / gain


def in_staged_order(values: torch.Tensor) -> torch.Tensor:
    """Reorder the last axis as `staged_channel` does."""
    return values.unflatten(-1, (-1, 4, 2, 4, 2)).transpose(-4, -2).flatten(-5)


def pack_trellis(trellis: torch.Tensor) -> torch.Tensor:
    experts, slices, tile_rows, tile_columns, size = trellis.shape
    blocks, lane_words = tile_columns // 8, size // 8
    words = trellis.contiguous().view(torch.int32)
    # matrix, step, quarter, block, strip, tile of the strip, quarter of the ring, word
    words = words.view(experts * slices, tile_rows // 4, 4, blocks, 4, 2, 4, lane_words)
    lanes = words.permute(0, 3, 1, 4, 5, 6, 2, 7).flatten(4, 6)
    pairs, odd = lanes.split([lane_words // 2 * 2, lane_words % 2], dim=-1)
    strips = torch.cat(
        [pairs.unflatten(-1, (-1, 2)).transpose(-3, -2).flatten(4), odd.flatten(4)], -1
    )
    return strips.view(experts, slices, blocks, -1).view(torch.uint8)


def _relative_scales(matrix: Mxfp4Matrix) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales over each matrix's largest, and that one. A block of zeros has none."""
    used = (matrix.codes & 0x77).unflatten(-1, (-1, mxfp4.GROUP // 2)).any(-1).bool()
    scales = matrix.scales.view(torch.float8_e8m0fnu).float() * used
    largest = scales.amax((1, 2)).clamp(min=torch.finfo(torch.float32).tiny)
    return scales / largest[:, None, None], largest


def _pack_fp4(codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    experts, outputs, groups = scales.shape
    steps = codes.shape[-1] * 2 // STEP
    # The kernels' scales have no sign, so a negative one hands it to its codes.
    flips = (scales < 0).to(torch.uint8) * 0x88
    codes = codes.reshape(experts, outputs, groups, -1) ^ flips[..., None]
    # The largest scale goes to fp16's top binade. Weights are then exact down to scales 2^24 times
    # smaller, which takes in all of E4M3.
    gain = _power_of_two_below(2.0**16, scales.abs().amax((1, 2)))
    scale_bytes = ((scales.abs() * gain[:, None, None]).half().view(torch.int16) >> 7).byte()

    # block, strip, group, fragment, odd output, step
    cells = (experts, outputs // BLOCK, 4, 8, 2, 2, steps)
    codes = codes.view(*cells, 4, 2, 4).permute(5, 8, 0, 1, 6, 2, 9, 3, 7, 4)
    table = _code_table(codes.device)
    words = table[0][codes[0, 0].int()]
    for register in range(1, 4):
        words |= table[register][codes[register % 2, register // 2].int()]
    scale_bytes = scale_bytes.view(*cells, -1).permute(0, 1, 6, 2, 3, 7, 5, 4)
    strips = [words.flatten(4).contiguous().view(torch.uint8), scale_bytes.flatten(4)]
    return torch.cat(strips, dim=-1).flatten(2), 2.0**14 / gain


def _power_of_two_below(limit: float, peak: torch.Tensor) -> torch.Tensor:
    """The largest power of two that keeps `peak` below `limit`, itself a power of two."""
    mantissa, _ = torch.frexp(peak)
    return torch.where(peak > 0, mantissa / peak, 1.0) * limit


@cache
def _code_table(device: torch.device) -> torch.Tensor:
    """For each operand register, the word that a byte of two codes contributes."""
    byte = torch.arange(256, dtype=torch.int64, device=device)
    codes = (byte & 15) | (byte >> 4) << 16
    words = [
        (codes >> 3 & 0x10001) << sign | (codes & 0x70007) << magnitude
        for sign, magnitude in _CODE_SHIFTS
    ]
    return torch.stack(words).to(torch.int32)
