"""One stored matrix, in any encoding: checked, and read whole."""

from __future__ import annotations

import numpy as np
import torch

from sglang_laguna.checkpoint.stored import StoredMatrix
from sglang_laguna.checkpoint.trellis import read_vector
from sglang_laguna.checkpoint.values import check_codes, check_matrix, multiplier
from sglang_laguna.formats.encodings import MXFP4, Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix


def read_matrix(matrix: StoredMatrix) -> Exl3Matrix | Nvfp4Matrix | Mxfp4Matrix:
    """On the CPU, with any padding."""
    check_matrix(matrix)
    codes = matrix.tensors[0].read()
    check_codes(matrix, np.asarray(codes.view(torch.uint8)))
    if isinstance(matrix.encoding, Trellis):
        suh, svh = map(read_vector, matrix.tensors[1:])
        return Exl3Matrix(codes, suh, svh, matrix.encoding.codebook)
    codes, scales = codes.view(torch.uint8), matrix.tensors[1].read().view(torch.uint8)
    if matrix.encoding == MXFP4:
        return Mxfp4Matrix(codes, scales)
    return Nvfp4Matrix(codes, scales.view(torch.float8_e4m3fn), multiplier(matrix))
