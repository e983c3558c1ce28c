"""Reading safetensors files.

The safetensors package checks a header, but cannot read into a given buffer. We need that to put
a rank's share of each tensor straight into its place in a stack, from many threads.
"""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import shown
from sglang_laguna.storage.files import LENGTH_BYTES, errors_at, regular_size

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LFS_POINTER_START = b"version "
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
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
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


class StoredTensor(NamedTuple):
    path: Path
    name: str
    info: TensorInfo

    def read(self) -> torch.Tensor:
        with errors_at(self.path), TensorFile(self.path) as file:
            return file.read(self.info)

    def read_bytes(self, start: int = 0, count: int | None = None) -> np.ndarray:
        data = np.empty(self.info.nbytes - start if count is None else count, np.uint8)
        with errors_at(self.path), TensorFile(self.path) as file:
            file.read_into([(self.info.offset + start, data)])
        return data

    def mapped(self) -> torch.Tensor:
        with errors_at(self.path), TensorFile(self.path) as file:
            return file.mapped(self.info)

    def require(self, dtype: torch.dtype, shape: tuple[int, ...]) -> StoredTensor:
        if self.info.dtype != dtype or self.info.shape != shape:
            with errors_at(self.path):
                check_tensor(self.name, self.info, dtype, shape)
        return self

    def fault(self, cause: str) -> LagunaError:
        return LagunaError(f"{self.path}: {self.name} {cause}")


class DerivedTensor(StoredTensor):
    """One that is made from stored ones when it is read. It lies, in name, where the first does."""

    sources: Sequence[StoredTensor]
    _build: Callable[[], torch.Tensor]

    @classmethod
    def of(
        cls,
        name: str,
        dtype: torch.dtype,
        shape: tuple[int, ...],
        sources: Sequence[StoredTensor],
        build: Callable[[], torch.Tensor],
    ) -> DerivedTensor:
        info = TensorInfo(dtype, shape, math.prod(shape) * dtype.itemsize, sources[0].info.offset)
        tensor = cls(sources[0].path, name, info)
        tensor.sources, tensor._build = sources, build
        return tensor

    def read(self) -> torch.Tensor:
        return self._build()

    mapped = read


class TensorFile:
    """An open file. Its refusals do not name it: use it inside `files.errors_at`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = regular_size(path)
        self._descriptor = os.open(path, os.O_RDONLY)

    def __enter__(self) -> TensorFile:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def header(self) -> tuple[dict[str, TensorInfo], dict[str, object]]:
        """The tensors, which are known to fill the file exactly, and the metadata."""
        prefix = os.pread(self._descriptor, LENGTH_BYTES, 0)
        length = int.from_bytes(prefix, "little")
        start = LENGTH_BYTES + length
        if prefix == _LFS_POINTER_START:
            raise LagunaError(
                "this is a Git LFS pointer, not a safetensors file; "
                "run `git lfs pull`, or download with `hf download`."
            )
        if length > MAX_HEADER_BYTES:
            raise LagunaError(
                "this is not a safetensors file."
                if start > self._size
                else f"the header takes {length:,} bytes, but safetensors allows "
                f"{MAX_HEADER_BYTES:,}; save its tensors in several shards."
            )
        if start > self._size:
            raise LagunaError(f"the file is truncated: its {self._size} bytes end in the header.")
        tensors = {}
        kinds: dict[tuple[object, ...], tuple[torch.dtype, tuple[int, ...], int]] = {}
        try:
            with safe_open(self._path, "numpy") as file:
                # The package has checked that each tensor starts where the one before it ends.
                for name in file.offset_keys():
                    view = file.get_slice(name)
                    if (key := (view.get_dtype(), *view.get_shape())) not in kinds:
                        kinds[key] = _kind(name, *key)
                    info = tensors[name] = TensorInfo(*kinds[key], start)
                    start += info.nbytes
                return tensors, dict(file.metadata() or {})
        except SafetensorError as error:
            if "not fully covered" in str(error):
                raise LagunaError(
                    f"the file is truncated or too long: its {self._size} bytes are not "
                    "what its header describes."
                ) from None
            raise LagunaError(f"the header is malformed ({shown(str(error))}).") from None

    def read(self, info: TensorInfo) -> torch.Tensor:
        tensor = torch.empty(info.shape, dtype=info.dtype, device="cpu")
        if info.nbytes:
            self.read_into([(info.offset, tensor.view(-1).view(torch.uint8).numpy())])
        return tensor

    def bytes_at(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)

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


def _kind(name: str, code: str, *shape: int) -> tuple[torch.dtype, tuple[int, ...], int]:
    if code not in _DTYPES:
        raise LagunaError(f"the tensor {shown(name)} has the unknown type {shown(code)}.")
    if code == "F4":  # the header counts values, and torch pairs of them
        if shape[-1] % 2:
            raise LagunaError(f"the 4-bit tensor {shown(name)} has rows of an odd length.")
        shape = (*shape[:-1], shape[-1] // 2)
    return _DTYPES[code], shape, math.prod(shape) * _DTYPES[code].itemsize
