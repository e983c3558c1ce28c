"""Finding an NVFP4 or MXFP4 matrix among a folder's tensors, however its maker named them."""

from __future__ import annotations

import torch

from sglang_laguna.checkpoint.matrix import read_matrix
from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS, MODELOPT, Nvfp4Layout
from sglang_laguna.checkpoint.stored import StoredMatrix, even_form, fields, slice_bytes
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import MXFP4, NVFP4
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_file import StoredTensor
from sglang_laguna.storage.tensor_folder import TensorFolder

_CODES = ("weight_packed", "weight")
_CODE_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_EXPONENTS = ("scale", "weight_scale", "weight_scale_inv")
_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
FLOAT4_SUFFIXES = frozenset(
    {*_CODES, *_EXPONENTS, "weight_shape"}
    | {name for it in (COMPRESSED_TENSORS, MODELOPT) for name in (it.global_scale, it.input_scale)}
)


def find_float4(tensors: TensorFolder, prefix: str, shape: tuple[int, int]) -> StoredMatrix | None:
    """`shape` is `(out, in)`. `None` if the matrix is absent, or has wider weights."""
    for naming in (COMPRESSED_TENSORS, MODELOPT):
        if f"{prefix}.{naming.global_scale}" in tensors:
            return find_nvfp4(tensors, prefix, shape, naming)
    codes = _first(tensors, prefix, _CODES, _CODE_DTYPES)
    exponents = _first(tensors, prefix, _EXPONENTS, _EXPONENT_DTYPES)
    if codes is None or exponents is None:
        return None
    for stored, (_, sizes) in zip((codes, exponents), fields(MXFP4, *shape), strict=True):
        stored.require(stored.info.dtype, sizes)
    return StoredMatrix(MXFP4, (codes, exponents))


def find_nvfp4(
    tensors: TensorFolder, prefix: str, shape: tuple[int, int], naming: Nvfp4Layout
) -> StoredMatrix:
    stored = tuple(tensors[f"{prefix}.{suffix}"] for suffix in naming.weight_suffixes)
    for suffix, (path, _, info) in zip(naming.weight_suffixes, stored, strict=True):
        with errors_at(path):
            naming.check_layout(prefix, suffix, info, shape)
    return StoredMatrix(NVFP4, stored, naming=naming)


def read_float4(
    tensors: TensorFolder, prefix: str, shape: tuple[int, int]
) -> Nvfp4Matrix | Mxfp4Matrix:
    matrix = find_float4(tensors, prefix, shape)
    if matrix is None:
        raise LagunaError(f"{tensors.model_dir}: {prefix} is missing, or neither NVFP4 nor MXFP4.")
    read = read_matrix(matrix)
    assert isinstance(read, Nvfp4Matrix | Mxfp4Matrix)
    return read


def _first(
    tensors: TensorFolder, prefix: str, suffixes: tuple[str, ...], dtypes: tuple[torch.dtype, ...]
) -> StoredTensor | None:
    found = (tensors.get(f"{prefix}.{suffix}") for suffix in suffixes)
    return next((stored for stored in found if stored and stored.info.dtype in dtypes), None)


def hot_expert_bytes(spec: ModelSpec) -> int:
    return slice_bytes(even_form(NVFP4, spec.width, 1, len(spec.projections))[0], spec.hidden)
