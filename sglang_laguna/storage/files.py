"""JSON read within bounds, and files written atomically.

Each writer returns the SHA-256 of what it was given, which later damage to the file cannot change.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sglang_laguna.errors import LagunaError


class JsonLimits(NamedTuple):
    nbytes: int
    values: int


LENGTH_BYTES = 8  # before a safetensors header
CHUNK_BYTES = 1 << 22
DESCRIPTION_LIMITS = JsonLimits(64_000_000, 1_000_000)
# An index names every tensor, and the largest packs have 800,000.
INDEX_LIMITS = JsonLimits(512_000_000, 4_000_000)


@contextmanager
def errors_at(path: Path) -> Iterator[None]:
    """Name `path` in any refusal or operating-system error that the block raises."""
    try:
        yield
    except LagunaError as error:
        raise LagunaError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise LagunaError(f"{path}: the file is missing.") from None
    except OSError as error:
        raise LagunaError(f"{path}: {error.strerror or error}.") from None


def regular_size(path: Path) -> int:
    """The size of a regular file. Opening anything else, such as a pipe, could block for ever."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise LagunaError("this is not a regular file.")
    return status.st_size


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`, but follow no link: a hub snapshot's files link into a flat folder of blobs."""
    return Path(os.path.expanduser(path)).absolute()


def read_bytes(path: Path, most: int = DESCRIPTION_LIMITS.nbytes) -> bytes:
    with errors_at(path):
        if regular_size(path) > most:
            raise LagunaError(f"the file is larger than {most // 10**6} MB.")
        return path.read_bytes()


def read_json(path: Path, limits: JsonLimits = DESCRIPTION_LIMITS) -> dict[str, Any]:
    data = read_bytes(path, limits.nbytes)
    with errors_at(path):
        return parse_json(data, limits)


def read_json_value(path: Path) -> Any:
    """Like `read_json`, for a file that need not hold an object."""
    data = read_bytes(path)
    with errors_at(path):
        return _parse_value(data, DESCRIPTION_LIMITS)


def parse_json(data: bytes, limits: JsonLimits = DESCRIPTION_LIMITS) -> dict[str, Any]:
    if not isinstance(value := _parse_value(data, limits), dict):
        raise LagunaError("the JSON must be an object.")
    return value


def _parse_value(data: bytes, limits: JsonLimits) -> Any:
    """In UTF-8, -16 or -32, refusing what would take long or much memory."""
    if sum(map(data.count, (b",", b"[", b"{"))) > limits.values:
        raise LagunaError(f"the JSON holds more than {limits.values:,} values.")
    try:
        return json.loads(data, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise LagunaError("the JSON is nested too deeply.") from None
    except ValueError as error:
        raise LagunaError(f"this is not valid JSON ({error}).") from None


def write_bytes(path: Path, data: bytes) -> str:
    with replacing(path) as partial:
        partial.write_bytes(data)
    return hashlib.sha256(data).hexdigest()


def write_json(path: Path, value: object) -> str:
    return write_bytes(path, f"{json.dumps(value, indent=1)}\n".encode())


def copy_file(source: Path, path: Path) -> str:
    digest = hashlib.sha256()
    with replacing(path) as partial, source.open("rb") as old, partial.open("wb") as new:
        while piece := old.read(CHUNK_BYTES):
            digest.update(piece)
            new.write(piece)
    return digest.hexdigest()


def save_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None
) -> str:
    packed = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as partial:
        try:
            save_file(packed, partial, dict(metadata or {"format": "pt"}))
            with safe_open(partial, "numpy") as saved:
                order = saved.offset_keys()
        except SafetensorError as error:
            raise LagunaError(f"writing failed ({error}).") from None
        # Only the header is read back, since the package alone knows how it lays that out.
        with partial.open("rb") as file:
            length = file.read(LENGTH_BYTES)
            digest = hashlib.sha256(length + file.read(int.from_bytes(length, "little")))
    for name in order:
        digest.update(_bytes_of(packed[name]))
    return digest.hexdigest()


def tensors_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """The SHA-256 of their names, types, shapes and values, in whatever order they come."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(_bytes_of(tensor.cpu().contiguous()))
    return digest.hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with errors_at(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would leave the file private
            yield partial
            partial.chmod(mode)
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    # torch calls a lone element contiguous whatever its stride, and then cannot view it.
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise LagunaError(f"the key {key[:60]!r} appears twice in one object.")
            seen.add(key)
    return value
