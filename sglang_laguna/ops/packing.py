"""From the checkpoint's byte order to the kernels', which `kernels/layout.h` describes.

Every function takes a stack of experts. No value changes: powers of two move into the multiplier.
"""

from __future__ import annotations

from functools import cache

import torch

from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

BLOCK = 128
_STEP = 64
# Where a code's sign and its three magnitude bits go in a half word, for each operand register.
_CODE_SHIFTS = ((15, 9), (12, 6), (14, 3), (13, 0))


def pack_trellis(trellis: torch.Tensor) -> torch.Tensor:
    """int16 `[experts, slices, in / 16, out / 16, 16 * bits]` to uint8 `[experts, bytes]`."""
    experts, slices, tile_rows, tile_columns, size = trellis.shape
    words = trellis.contiguous().view(torch.int64)
    # slice, step, quarter, strip, tile of the strip, quarter of the ring, word pair
    words = words.view(experts * slices, tile_rows // 4, 4, tile_columns // 8, 4, 2, 4, size // 16)
    return words.permute(0, 3, 1, 4, 7, 5, 6, 2).reshape(experts, -1).view(torch.uint8)


def pack_nvfp4(matrix: Nvfp4Matrix) -> tuple[torch.Tensor, torch.Tensor]:
    """To uint8 `[experts, bytes]`, and the multiplier of the kernels' decoded values."""
    experts, outputs, groups = matrix.scales.shape
    scales = matrix.scales.float()
    # The kernels' scales have no sign, so a negative one hands it to its codes.
    flips = (scales < 0).to(torch.uint8) * 0x88
    codes = matrix.codes.reshape(experts, outputs, groups, 8) ^ flips[..., None]
    # The largest scale goes to fp16's top binade. All of E4M3 then lies in its normal range.
    gain = _power_of_two_below(2.0**16, scales.abs().amax((1, 2)))
    scale_bytes = ((scales.abs() * gain[:, None, None]).half().view(torch.int16) >> 7).byte()

    # block, strip, group, fragment, odd output, step, quarter
    cells = (experts, outputs // BLOCK, 4, 8, 2, 2, groups * 16 // _STEP, 4)
    codes = codes.view(*cells, 2, 4).permute(5, 8, 0, 1, 6, 2, 9, 3, 7, 4)
    table = _code_table(codes.device)
    words = table[0][codes[0, 0].int()]
    for register in range(1, 4):
        words |= table[register][codes[register % 2, register // 2].int()]
    scale_bytes = scale_bytes.view(cells).permute(0, 1, 6, 2, 3, 7, 5, 4)
    strips = [words.flatten(4).contiguous().view(torch.uint8), scale_bytes.flatten(4)]
    return torch.cat(strips, dim=-1).view(experts, -1), matrix.multiplier.float() * (2.0**14 / gain)


def normalise_input_scales(suh: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Bring each vector's peak into [1/2, 1), so that scaled inputs keep fp16's precision."""
    gain = _power_of_two_below(1.0, suh.abs().amax(-1).float())
    return (suh.float() * gain[..., None]).half(), 1 / gain


def in_staged_order(values: torch.Tensor) -> torch.Tensor:
    """Reorder the last axis as `staged_channel` does."""
    return values.unflatten(-1, (-1, 4, 2, 4, 2)).transpose(-4, -2).flatten(-5)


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
