"""Reading a weight in whichever type its checkpoint stores it."""

from __future__ import annotations

import torch

from sglang_laguna.checkpoint.float4 import FLOAT4_SUFFIXES, find_float4, read_float4
from sglang_laguna.convert.sources.expert import SourceMatrix
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.fp8 import FP8_TYPES, Fp8Matrix
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_folder import TensorFolder

# What a quantized module keeps beside its codes. FP8's are among those of the 4-bit floats.
SCALE_SUFFIXES = FLOAT4_SUFFIXES - {"weight", "weight_packed"} | {"activation_scale"}
_PLAIN_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def fp8_scale_name(tensors: TensorFolder, weight: str) -> str | None:
    names = (f"{weight}_scale_inv", f"{weight}_scale", f"{weight.rpartition('.')[0]}.scale")
    return next((name for name in names if name in tensors), None)


def is_quantized(tensors: TensorFolder, module: str) -> bool:
    weight = tensors.get(f"{module}.weight")
    return weight.info.dtype not in _PLAIN_TYPES if weight else f"{module}.weight_packed" in tensors


def read_matrix(
    tensors: TensorFolder, module: str, shape: tuple[int, int] | None = None
) -> SourceMatrix:
    """Without `shape`, the stored one is taken."""
    name = f"{module}.weight"
    codes = tensors.get(f"{module}.weight_packed") or tensors[name]
    if codes.info.dtype not in (*_PLAIN_TYPES, *FP8_TYPES) and len(codes.info.shape) == 2:
        shape = shape or (codes.info.shape[0], 2 * codes.info.shape[1])
        if find_float4(tensors, module, shape):
            return read_float4(tensors, module, shape)
    return read_weight(tensors, name)


def read_weight(
    tensors: TensorFolder, name: str, expert: int | None = None
) -> torch.Tensor | Fp8Matrix:
    """A tensor of 8 bits or more, or one expert's part of a stacked one."""

    def read(name: str) -> torch.Tensor:
        stacked = expert is not None and tensors.info(name).shape not in ((), (1,))
        return tensors.mapped(name)[expert].clone() if stacked else tensors.read(name)

    scale = check_weight(tensors, name)
    if scale is None:
        return read(name)
    codes, scales = read(name), read(scale)
    with errors_at(tensors.path(scale)):
        try:
            return Fp8Matrix.of(codes, scales)
        except LagunaError as error:
            raise LagunaError(f"{name} is FP8, but {error}") from None


def check_weight(
    tensors: TensorFolder, name: str, shape: tuple[int, ...] | None = None
) -> str | None:
    """Refuse what `read_weight` cannot take, and return the name of the scales if it is FP8."""
    info, where = tensors.info(name), f"{name} in {tensors.model_dir}"
    scale = fp8_scale_name(tensors, name) if info.dtype in FP8_TYPES else None
    if info.dtype not in _PLAIN_TYPES and (scale is None or len(info.shape) < 2):
        raise LagunaError(
            f"{where} is {info.dtype}; it must be unquantized, or FP8, NVFP4 or MXFP4 with scales"
        )
    if shape not in (None, info.shape):
        raise LagunaError(
            f"{where} has shape {list(info.shape)}, but config.json makes it {list(shape or ())}"
        )
    return scale
