"""Telling the zeros that an interrupted download leaves from those of a 4-bit float's encoder.

Some models have channels whose weights are all but zero. An encoder gives all their blocks the same
scale, and codes of zero or, where that scale is zero, of any one size. A hole ruins only one of the
two tensors, and leaves the other as varied as it was.
"""

from __future__ import annotations

from math import gcd

import numpy as np

from sglang_laguna.checkpoint.stored import StoredMatrix
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import NVFP4
from sglang_laguna.storage.tensor_file import StoredTensor

# Aligned runs of these lengths lie in any hole of a 4 KiB page.
_CODES_RUN, _SCALES_RUN = 2048, 512
_MAGNITUDE = 0x07  # of a code
_TINY_EXPONENT = 16  # MXFP4 encoders clamp their scales to some power below 2^-111


def hole_in(stored: StoredTensor) -> LagunaError:
    return stored.fault(
        "holds a long run of zeros, as an interrupted download leaves; fetch the file again."
    )


def has_zero_run(data: np.ndarray, nbytes: int) -> bool:
    """Whether an aligned run of `nbytes`, which is a multiple of 8, is all zeros."""
    flat = data.reshape(-1).view(np.uint8)
    runs = flat[: len(flat) - len(flat) % nbytes].view(np.uint64).reshape(-1, nbytes // 8)
    return not runs[runs[:, 0] == 0].any(axis=1).all()


def refuse_float4_holes(matrix: StoredMatrix) -> None:
    """Reads the whole matrix, so it is for one in which zeros have been seen."""
    stored_codes, stored_scales = matrix.tensors[:2]
    codes, scales = stored_codes.read_bytes(), stored_scales.read_bytes()
    if not scales.any():
        raise hole_in(stored_scales)
    beside_codes = _beside_zeros(codes, _CODES_RUN, scales)
    if matrix.encoding == NVFP4:
        # compressed-tensors has one scale for blocks of zeros, and another for the smallest.
        is_varied = len(np.unique(beside_codes[beside_codes != 0])) > 2
    else:
        is_varied = len(np.unique(beside_codes[beside_codes > _TINY_EXPONENT])) > 1
    if is_varied:
        raise hole_in(stored_codes)
    sizes = _beside_zeros(scales, _SCALES_RUN, codes) & _MAGNITUDE
    if ((sizes != 0) & (sizes != _MAGNITUDE)).any():
        raise hole_in(stored_scales)


def _beside_zeros(data: np.ndarray, run: int, other: np.ndarray) -> np.ndarray:
    """The bytes of `other` that belong to the same weights as the runs of zeros in `data`."""
    runs = data.reshape(-1, gcd(len(data), run))
    return other.reshape(len(runs), -1)[~runs.any(axis=1)]
