"""Faults that show only in a tensor's values."""

from __future__ import annotations

import numpy as np
import torch

from sglang_laguna.checkpoint.holes import has_zero_run, hole_in, refuse_float4_holes
from sglang_laguna.checkpoint.stored import StoredExpert, StoredMatrix, matrices_of
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.mxfp4 import NAN_SCALE
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_file import StoredTensor

_FP16_EXPONENT = 0x7C00
_E4M3_NAN = 0x7F  # with either sign; the format has no infinity
_BLOCK_BYTES = 512
_SUSPECT_BYTES = 64  # of 4-bit codes: the least that a rank holds of a row


def check_trellis(stored: StoredTensor, data: np.ndarray) -> None:
    """Zeros decode to one large value throughout, so no encoder writes a block of them."""
    if has_zero_run(data, _BLOCK_BYTES):
        raise hole_in(stored)


def check_codes(matrix: StoredMatrix, data: np.ndarray) -> None:
    """`data` is any part of the matrix's first tensor."""
    if isinstance(matrix.encoding, Trellis):
        check_trellis(matrix.tensors[0], data)
    elif has_zero_run(data, _SUSPECT_BYTES):
        refuse_float4_holes(matrix)


def check_block_scales(matrix: StoredMatrix, data: np.ndarray) -> None:
    """`data` is any part of a 4-bit float's scales, as bytes."""
    check_scales(matrix.tensors[1], data)
    if not data.all():
        refuse_float4_holes(matrix)


def check_scales(stored: StoredTensor, data: np.ndarray) -> None:
    """On the bits: numpy's own `isfinite` converts every element first, and has no FP8."""
    dtype = stored.info.dtype
    if dtype == torch.float16:
        if (data.view(np.uint16) & _FP16_EXPONENT).max() == _FP16_EXPONENT:
            raise stored.fault("holds a scale that is not finite.")
    elif dtype.itemsize == 1:
        nan = _E4M3_NAN if dtype == torch.float8_e4m3fn else NAN_SCALE
        if (data & nan).max() == nan:
            raise stored.fault("holds a scale that is NaN.")


def check_marker(matrix: StoredMatrix, low_word: np.ndarray) -> None:
    assert matrix.marker and isinstance(matrix.encoding, Trellis)
    found, codebook = low_word.view("<u4")[0], matrix.encoding.codebook
    if found != codebook.multiplier:
        raise matrix.marker.fault(
            f"names an unknown codebook, {found:#x}; {codebook.name} is {codebook.multiplier:#x}."
        )


def multiplier(matrix: StoredMatrix, value: torch.Tensor | None = None) -> torch.Tensor:
    """What multiplies an NVFP4 matrix. `value` is its global scale, if that has been read."""
    assert matrix.naming
    stored = matrix.tensors[2]
    value = stored.read() if value is None else value
    with errors_at(stored.path):
        return matrix.naming.multiplier(stored.name.rpartition(".")[0], value)


def check_values(expert: StoredExpert) -> None:
    for matrix in matrices_of([expert]):
        check_matrix(matrix)


def check_matrix(matrix: StoredMatrix) -> None:
    """Refuse what loading would, but of the codes read only the end."""
    codes, scales, *_ = matrix.tensors
    if isinstance(matrix.encoding, Trellis):
        for vector in matrix.tensors[1:]:
            check_scales(vector, vector.read_bytes())
    else:
        check_block_scales(matrix, scales.read_bytes())
    if matrix.naming:
        multiplier(matrix)
    if matrix.marker:
        check_marker(matrix, matrix.marker.read_bytes(0, 4))
    check_codes(matrix, codes.read_bytes(max(0, codes.info.nbytes - _BLOCK_BYTES)))
