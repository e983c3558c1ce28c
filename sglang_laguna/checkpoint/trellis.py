"""The tensors of an EXL3 matrix: naming them, and finding them in a folder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod

import torch

from sglang_laguna.checkpoint.stored import StoredMatrix
from sglang_laguna.formats.codebooks import CODEBOOKS, PAIR, THREE_INST, Codebook
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import ROTATION, TILE, Exl3Matrix
from sglang_laguna.storage.tensor_file import StoredTensor, describe
from sglang_laguna.storage.tensor_folder import TensorFolder

MARKER_DTYPES = (torch.int32, torch.uint32, torch.int64, torch.uint64)
SIGNS_A_WORD = 16
# Other readers take a `trellis` with an unknown marker for 3inst, so pair codes have another name.
_EXL3_CODES, _PAIR_CODES = CODES_SUFFIXES = ("trellis", "pair_trellis")
# A marker is named after its codebook. Old files have packed signs in `su` and `sv`.
TRELLIS_SUFFIXES = frozenset({*CODES_SUFFIXES, "suh", "svh", "su", "sv", *CODEBOOKS})
_TILES_A_RUN = ROTATION // TILE


def trellis_tensors(prefix: str, matrix: Exl3Matrix) -> dict[str, torch.Tensor]:
    """Copies, since safetensors refuses tensors that share memory."""
    codebook = matrix.codebook
    parts = {_codes_suffix(codebook): matrix.trellis, "suh": matrix.suh, "svh": matrix.svh}
    if codebook != THREE_INST:
        parts[codebook.name] = torch.tensor(codebook.multiplier).to(torch.int32)
    return {f"{prefix}.{suffix}": tensor.clone() for suffix, tensor in parts.items()}


def has_trellis(tensors: TensorFolder, prefix: str) -> bool:
    return any(f"{prefix}.{suffix}" in tensors for suffix in CODES_SUFFIXES)


def find_trellis(tensors: TensorFolder, prefix: str, shared: Sequence[str] = ()) -> StoredMatrix:
    """Its sizes and rate are the trellis's own. `shared` names vectors for one that it lacks."""
    marker, codebook = _marker(tensors, prefix)
    trellis = _codes(tensors, prefix, codebook)
    dtype, shape = trellis.info[:2]
    whole = len(shape) == 3 and all(size and size % _TILES_A_RUN == 0 for size in shape[:2])
    if dtype != torch.int16 or not whole:
        raise trellis.fault(
            f"is {describe(dtype, shape)}, but must be int16 [in/16, out/16, 16 * bits] "
            f"with sizes that are multiples of {ROTATION}."
        )
    encoding = _encoding(shape[2], codebook.name)
    if not encoding.exists:
        raise trellis.fault(f"has {encoding.bits:g} bits a weight, which {codebook.name} lacks.")
    suh = _vector(tensors, prefix, shared, "su", shape[0] * TILE)
    svh = _vector(tensors, prefix, shared, "sv", shape[1] * TILE)
    return StoredMatrix(encoding, (trellis, suh, svh), marker)


def stored_shape(matrix: StoredMatrix) -> tuple[int, int]:
    """`(out, in)`, with any padding."""
    rows, columns, _ = matrix.tensors[0].info.shape
    return columns * TILE, rows * TILE


def read_vector(stored: StoredTensor) -> torch.Tensor:
    vector = stored.read()
    if vector.dtype == torch.float16:
        return vector
    negative = vector[:, None].int() >> torch.arange(SIGNS_A_WORD, device="cpu") & 1
    return (1 - 2 * negative).flatten().half()


@cache
def _encoding(tile_size: int, codebook: str) -> Trellis:
    return Trellis(tile_size / TILE, CODEBOOKS[codebook])


def _codes_suffix(codebook: Codebook) -> str:
    return _PAIR_CODES if codebook == PAIR else _EXL3_CODES


def _codes(tensors: TensorFolder, prefix: str, codebook: Codebook) -> StoredTensor:
    if other := tensors.get(f"{prefix}.{_EXL3_CODES if codebook == PAIR else _PAIR_CODES}"):
        raise other.fault(
            f"contradicts its matrix's marker: only `{_PAIR_CODES}` goes with `{PAIR.name}`, "
            "and it needs it; fetch the pack again."
        )
    return tensors[f"{prefix}.{_codes_suffix(codebook)}"]


def _marker(tensors: TensorFolder, prefix: str) -> tuple[StoredTensor | None, Codebook]:
    found, codebook = None, THREE_INST
    for name, candidate in CODEBOOKS.items():
        if marker := tensors.get(f"{prefix}.{name}"):
            if found:
                raise marker.fault(f"contradicts {found.name}: a matrix has one codebook.")
            if marker.info.dtype not in MARKER_DTYPES or prod(marker.info.shape) != 1:
                raise marker.fault("must be one 32-bit or 64-bit integer.")
            found, codebook = marker, candidate
    for name in () if found else CODEBOOKS:
        if f"{prefix}.{name}" in tensors.absent:  # without it, the matrix would pass for 3inst
            tensors.info(f"{prefix}.{name}")  # refuses, naming it or its shard
    return found, codebook


def _vector(
    tensors: TensorFolder, prefix: str, shared: Sequence[str], side: str, size: int
) -> StoredTensor:
    name = f"{prefix}.{side}h"
    if name not in tensors and name not in tensors.absent:
        if signs := tensors.get(f"{prefix}.{side}"):
            return signs.require(torch.int16, (size // SIGNS_A_WORD,))
        name = next((it for it in shared if it.endswith(f"{side}h") and it in tensors), name)
    return tensors[name].require(torch.float16, (size,))
