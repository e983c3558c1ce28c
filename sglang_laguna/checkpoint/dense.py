"""Trellis matrices outside the routed experts, which are decoded once, while loading."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from sglang_laguna.checkpoint.stored import StoredMatrix
from sglang_laguna.checkpoint.trellis import find_trellis, read_vector, stored_shape
from sglang_laguna.checkpoint.values import check_matrix, check_trellis
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import ROTATION, TILE, Exl3Matrix
from sglang_laguna.models.dense_sizes import true_shape
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.tensor_folder import TensorFolder

# Decoding takes some 30 bytes a weight, so a head is decoded a few rows at a time.
_WEIGHTS_AT_ONCE = 1 << 23
DECODED_BYTES = 2  # a weight


@dataclass(frozen=True)
class DenseTrellis:
    stored: StoredMatrix
    shape: tuple[int, int]  # `(out, in)` without the padding

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.info.nbytes for tensor in self.stored.tensors)

    @property
    def decoded_bytes(self) -> int:
        return DECODED_BYTES * self.shape[0] * self.shape[1]

    def decode(self, device: torch.device | str, dtype: torch.dtype) -> torch.Tensor:
        """The weight as `nn.Linear` holds it."""
        assert isinstance(self.stored.encoding, Trellis)
        check_matrix(self.stored)
        codes, *vectors = self.stored.tensors
        trellis = codes.read()
        check_trellis(codes, np.asarray(trellis))
        suh, svh = (read_vector(vector).to(device) for vector in vectors)
        trellis, (outputs, inputs) = trellis.to(device), self.shape
        weight = torch.empty(self.shape, dtype=dtype, device=device)
        step = max(1, _WEIGHTS_AT_ONCE // (len(suh) * ROTATION)) * ROTATION
        for first in range(0, outputs, step):
            rows, tiles = slice(first, first + step), slice(first // TILE, (first + step) // TILE)
            part = Exl3Matrix(trellis[:, tiles], suh, svh[rows], self.stored.encoding.codebook)
            weight[rows] = part.dequantize()[: outputs - first, :inputs]
        return weight


def find_dense(
    tensors: TensorFolder, spec: ModelSpec, names: Iterable[str]
) -> dict[str, DenseTrellis]:
    """By module, the trellis matrices that any of `names` belongs to."""
    found = {}
    for name in names:
        module, _, suffix = name.rpartition(".")
        # A vector without its trellis is a fault too.
        if suffix in ("trellis", "suh", "svh") and module not in found:
            if module.rpartition(".")[2].startswith("rank"):
                raise tensors[name].fault("is a slice, but only routed experts may be sliced.")
            matrix = find_trellis(tensors, module)
            found[module] = DenseTrellis(matrix, true_shape(spec, module, stored_shape(matrix)))
    return found
