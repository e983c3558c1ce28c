"""Faults that show only in a tensor's values."""

from __future__ import annotations

import numpy as np
import torch

from sglang_laguna.checkpoint.stored import StoredExpert, StoredMatrix
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.mxfp4 import NAN_SCALE
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_file import StoredTensor, TensorFile

_FP16_EXPONENT = 0x7C00
_E4M3_NAN = 0x7F  # with either sign; the format has no infinity
_BLOCK_BYTES = 512


def check_trellis(stored: StoredTensor, data: np.ndarray) -> None:
    """Zeros decode to one large value throughout, so no encoder writes a block of them."""
    blocks = data.reshape(-1).view(np.uint64).reshape(-1, _BLOCK_BYTES // 8)
    if not blocks[blocks[:, 0] == 0].any(axis=1).all():
        raise stored.fault(
            "holds a long run of zeros, as an interrupted download leaves; fetch the file again."
        )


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
    """Refuse what loading would, but of the weights read only each trellis's end."""
    for part in expert:
        for matrix in part.matrices:
            check_matrix(matrix)


def check_matrix(matrix: StoredMatrix) -> None:
    weights, *scales = matrix.tensors
    if matrix.naming:
        multiplier(matrix)
        scales.pop()
    for stored in scales:
        check_scales(stored, _read(stored, 0, stored.info.nbytes))
    if matrix.marker:
        check_marker(matrix, _read(matrix.marker, 0, 4))
    if isinstance(matrix.encoding, Trellis):
        check_trellis(weights, _read(weights, weights.info.nbytes - _BLOCK_BYTES, _BLOCK_BYTES))


def _read(stored: StoredTensor, start: int, count: int) -> np.ndarray:
    data = np.empty(count, np.uint8)
    with errors_at(stored.path), TensorFile(stored.path) as file:
        file.read_into([(stored.info.offset + start, data)])
    return data
