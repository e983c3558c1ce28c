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
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from sglang_laguna.convert.settings import record_of
from sglang_laguna.convert.sources.expert import StoredExpert, StoredMatrix
from sglang_laguna.convert.sources.fp8 import Fp8Matrix
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.storage.files import errors_at, read_json, save_tensors, write_json

Record = TypeVar("Record")
_ORIGIN, _CHECKSUM = "origin", "checksum"
# Only the states of all tokens are larger, and summing those would slow calibration much.
_LARGEST_SUMMED = 1 << 28  # bytes
# A stored matrix's type shows in the names of its parts.
_MATRIX_TYPES: dict[frozenset[str], Callable[..., StoredMatrix]] = {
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
    with suppress(TypeError, ValidationError, LagunaError):
        # Its result is not used: ids are made of the numbers as they were written.
        _adapter(kind).validate_json(json.dumps(given), strict=True)
        if is_sound(record := kind(**given)):
            return record
    raise _damaged(path, stage)


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], origin: str) -> None:
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    save_tensors(path, tensors, {_ORIGIN: origin, _CHECKSUM: _checksum(tensors)})


def read_tensors(path: Path, stage: str, origin: str) -> dict[str, torch.Tensor]:
    require(path, stage)
    try:
        with errors_at(path), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise _damaged(path, stage) from error
    _check_origin(path, stage, metadata.pop(_ORIGIN, None), origin)
    if metadata and metadata != {_CHECKSUM: _checksum(tensors)}:  # the first release wrote none
        raise _damaged(path, stage)
    return tensors


def write_experts(path: Path, experts: dict[int, StoredExpert], origin: str) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for expert, matrices in experts.items():
        for projection, matrix in matrices.items():
            parts = {"weight": matrix} if isinstance(matrix, torch.Tensor) else vars(matrix)
            tensors |= {f"{expert}.{projection}.{part}": value for part, value in parts.items()}
    write_tensors(path, tensors, origin)


def read_experts(path: Path, origin: str) -> dict[int, StoredExpert]:
    found: dict[tuple[int, str], dict[str, torch.Tensor]] = {}
    for name, tensor in read_tensors(path, "plan", origin).items():
        number, projection, part = name.split(".")
        found.setdefault((int(number), projection), {})[part] = tensor
    experts: dict[int, StoredExpert] = {}
    for (expert, projection), parts in found.items():
        experts.setdefault(expert, {})[projection] = _MATRIX_TYPES[frozenset(parts)](**parts)
    return experts


def require(path: Path, stage: str) -> None:
    if not path.exists():
        raise LagunaError(f"{path} is missing; run --stage {stage} first, or copy it here")


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """A copy that was cut short may end in zeros, which would be packed as if they were weights."""
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if 0 < tensor.nbytes <= _LARGEST_SUMMED:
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
