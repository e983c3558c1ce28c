"""Writing the work folder's files, and refusing one that is missing, foreign or damaged.

Each file appears atomically. Files are copied between hosts, so each names the settings behind it:
its origin.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from sglang_laguna.convert.settings import record_of
from sglang_laguna.convert.sources.expert import SourceMatrix
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import Codebook
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.fp8 import Fp8Matrix
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.storage.files import errors_at, read_json, save_tensors, write_json

Record = TypeVar("Record")
TRELLIS_FIELDS = ("trellis", "suh", "svh")
_ORIGIN, _CRC = "origin", "crc32"
# Format 2's sum left out the values of larger tensors. Format 1 had none.
_PARTIAL_CRC, _LARGEST_IN_PARTIAL = "checksum", 1 << 28
# A stored matrix's type shows in the names of its parts.
_MATRIX_TYPES: dict[frozenset[str], Callable[..., SourceMatrix]] = {
    frozenset(part.name for part in fields(kind)): kind
    for kind in (Nvfp4Matrix, Mxfp4Matrix, Fp8Matrix)
} | {frozenset({"weight"}): lambda weight: weight}
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def write_record(path: Path, record: Any, origin: str | None = None) -> None:
    write_json(path, record_of(record) | ({_ORIGIN: origin} if origin else {}))


def read_record(
    path: Path,
    kind: type[Record],
    stage: str,
    origin: str | None = None,
    is_sound: Callable[[Record], bool] = lambda record: True,
) -> Record:
    require(path, stage)
    given = read_json(path)
    _check_origin(path, stage, given.pop(_ORIGIN, None), origin)
    if (record := parse_record(kind, given, is_sound)) is None:
        raise _damaged(path, stage)
    return record


def parse_record(
    kind: type[Record], given: Any, is_sound: Callable[[Record], bool] = lambda record: True
) -> Record | None:
    with suppress(TypeError, ValidationError, LagunaError):
        # Its result is not used: ids are made of the numbers as they were written.
        _adapter(kind).validate_json(json.dumps(given), strict=True)
        if is_sound(record := kind(**given)):
            return record
    return None


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], origin: str) -> None:
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    save_tensors(path, tensors, {_ORIGIN: origin, _CRC: _checksum(tensors)})


def read_tensors(path: Path, stage: str, origin: str) -> dict[str, torch.Tensor]:
    require(path, stage)
    try:
        with errors_at(path), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise _damaged(path, stage) from error
    _check_origin(path, stage, metadata.pop(_ORIGIN, None), origin)
    key, largest = (_PARTIAL_CRC, _LARGEST_IN_PARTIAL) if _PARTIAL_CRC in metadata else (_CRC, inf)
    if metadata and metadata != {key: _checksum(tensors, largest)}:
        raise _damaged(path, stage)
    return tensors


def write_matrices(path: Path, matrices: Mapping[str, SourceMatrix], origin: str) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for name, matrix in matrices.items():
        parts = {"weight": matrix} if isinstance(matrix, torch.Tensor) else vars(matrix)
        tensors |= {f"{name}.{part}": value for part, value in parts.items()}
    write_tensors(path, tensors, origin)


def read_matrices(path: Path, origin: str) -> dict[str, SourceMatrix]:
    found: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in read_tensors(path, "plan", origin).items():
        name, _, part = key.rpartition(".")
        found.setdefault(name, {})[part] = tensor
    return {name: _MATRIX_TYPES[frozenset(parts)](**parts) for name, parts in found.items()}


def write_trellis(path: Path, matrix: Exl3Matrix, origin: str) -> None:
    write_tensors(path, dict(zip(TRELLIS_FIELDS, matrix.tensors, strict=True)), origin)


def read_trellis(path: Path, origin: str, codebook: Codebook) -> Exl3Matrix:
    tensors = read_tensors(path, "encode", origin)
    return Exl3Matrix(tensors["trellis"], tensors["suh"], tensors["svh"], codebook)


def require(path: Path, stage: str) -> None:
    if not path.exists():
        raise LagunaError(f"{path} is missing; run --stage {stage} first, or copy it here")


def _checksum(tensors: Mapping[str, torch.Tensor], largest: float = inf) -> str:
    """A copy that was cut short may end in zeros, which would be packed as if they were weights."""
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if 0 < tensor.nbytes <= largest:
            flat = tensor.contiguous().as_strided([tensor.numel()], [1])
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _check_origin(path: Path, stage: str, found: object, origin: str | None) -> None:
    if found != origin:
        raise LagunaError(
            f"{path} comes from another conversion; delete it and run --stage {stage} again, "
            "or copy the right one here"
        )


def _damaged(path: Path, stage: str) -> LagunaError:
    return LagunaError(f"{path} is damaged; delete it and run --stage {stage} again")
