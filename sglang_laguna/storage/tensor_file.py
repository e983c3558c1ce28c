"""Reading safetensors files.

The safetensors package does not tell where a tensor lies. We need that to read a rank's share
of each file straight into its place in a stack, from many threads.
"""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_object, shown
from sglang_laguna.storage.files import MAX_JSON_BYTES, parse_json, regular_size

_LENGTH_BYTES = 8
_MAX_AXES = 8
_MAX_BUFFERS = 1024  # Linux's limit for one call
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class TensorInfo(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    offset: int  # from the start of the file


class TensorFile:
    """An open file. Its refusals do not name it: use it inside `files.errors_at`."""

    def __init__(self, path: Path) -> None:
        self._size = regular_size(path)
        self._descriptor = os.open(path, os.O_RDONLY)

    def __enter__(self) -> TensorFile:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def header(self) -> tuple[dict[str, TensorInfo], dict[str, object]]:
        """The tensors, which are known to fill the file exactly, and the metadata."""
        prefix = os.pread(self._descriptor, _LENGTH_BYTES, 0)
        length = int.from_bytes(prefix, "little")
        if length > MAX_JSON_BYTES:
            raise LagunaError("this is not a safetensors file (is it a Git LFS pointer?).")
        start = _LENGTH_BYTES + length
        if start > self._size:
            raise LagunaError(f"the file is truncated: its {self._size} bytes end in the header.")
        entries = parse_json(os.pread(self._descriptor, length, _LENGTH_BYTES))
        metadata = as_object(entries.pop("__metadata__", None) or {}, "the metadata")
        tensors = {name: _entry(name, entry, start) for name, entry in entries.items()}
        end = start
        for offset, nbytes in sorted((info.offset, info.nbytes) for info in tensors.values()):
            if offset != end:
                raise LagunaError("the header's tensors overlap or leave gaps.")
            end += nbytes
        if end != self._size:
            fault = "is truncated" if end > self._size else "is too long"
            raise LagunaError(f"the file {fault}: it has {self._size} bytes, not {end}.")
        return tensors, metadata

    def read(self, info: TensorInfo) -> torch.Tensor:
        tensor = torch.empty(info.shape, dtype=info.dtype, device="cpu")
        if info.nbytes:
            self.read_into([(info.offset, tensor.view(-1).view(torch.uint8).numpy())])
        return tensor

    def read_into(self, targets: Iterable[tuple[int, np.ndarray]]) -> None:
        """Fill each contiguous array from its offset.

        Neighbours share a system call, since after each one threads queue for the interpreter.
        """
        run: list[memoryview] = []
        start = end = 0
        for offset, out in sorted(targets, key=itemgetter(0)):
            if offset != end or len(run) == _MAX_BUFFERS:
                self._fill(run, start)
                run, start = [], offset
            run.append(out.data.cast("B"))
            end = offset + out.nbytes
        self._fill(run, start)

    def mapped(self, info: TensorInfo) -> torch.Tensor:
        """A non-empty tensor whose pages are read only when touched. It outlives this object."""
        skip = info.offset % mmap.ALLOCATIONGRANULARITY
        length, start = skip + info.nbytes, info.offset - skip
        try:
            pages = mmap.mmap(self._descriptor, length, access=mmap.ACCESS_COPY, offset=start)
        except ValueError:
            raise LagunaError("the file was truncated while it was being read.") from None
        return torch.frombuffer(pages, dtype=info.dtype, offset=skip).view(info.shape)

    def _fill(self, buffers: list[memoryview], offset: int) -> None:
        while buffers:
            count = os.preadv(self._descriptor, buffers, offset)
            if count == 0:
                raise LagunaError("the file was truncated while it was being read.")
            offset += count
            while buffers and count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            if count:
                buffers[0] = buffers[0][count:]


def check_tensor(
    name: str, found: TensorInfo | torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]
) -> None:
    if found.dtype != dtype or tuple(found.shape) != shape:
        raise LagunaError(
            f"{name} is {describe(found.dtype, tuple(found.shape))}, "
            f"but must be {describe(dtype, shape)}."
        )


def describe(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"


def _entry(name: str, entry: object, start: int) -> TensorInfo:
    if isinstance(entry, dict):
        kind, shape, span = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
        if isinstance(kind, str) and kind not in _DTYPES:
            raise LagunaError(f"the tensor {shown(name)} has the unknown type {shown(kind)}.")
        if isinstance(kind, str) and isinstance(shape, list) and isinstance(span, list):
            sound = len(span) == 2 and len(shape) <= _MAX_AXES
            if sound and all(type(size) is int and 0 <= size < 2**48 for size in shape + span):
                dtype, nbytes = _DTYPES[kind], span[1] - span[0]
                if nbytes == math.prod(shape) * dtype.itemsize:
                    return TensorInfo(dtype, tuple(shape), nbytes, start + span[0])
    raise LagunaError(f"the header's entry for {shown(name)} is malformed.")
