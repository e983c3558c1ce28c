"""Reading a group of experts, in parallel, each piece straight into its place in a stack."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sglang_laguna.checkpoint.biases import read_biases
from sglang_laguna.checkpoint.placement import Group, Member
from sglang_laguna.checkpoint.stored import StoredExpert, StoredMatrix, fields, matrix_shapes
from sglang_laguna.checkpoint.trellis import read_vector
from sglang_laguna.checkpoint.values import (
    check_block_scales,
    check_codes,
    check_marker,
    check_scales,
    multiplier,
)
from sglang_laguna.formats.encodings import NVFP4, Encoding, Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import Experts, padded
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_file import StoredTensor, TensorFile
from sglang_laguna.storage.threads import in_parallel


def read_group(
    group: Group,
    find: Callable[[int], StoredExpert],
    spec: ModelSpec,
    ranks: int = 1,
    advance: Callable[[], object] = lambda: None,
) -> Experts[Any]:
    """On the CPU. `find` locates an expert's tensors, and `advance` is called after each expert."""
    form, lead = group.form, (len(group.members), group.pieces)
    count = len(form.encodings)
    shapes = matrix_shapes(padded(spec.hidden), form.width, count)
    layouts = [fields(it, *shape) for it, shape in zip(form.encodings, shapes, strict=True)]
    # numpy asks for huge pages, and copies on one thread, where torch would start a pool in ours.
    stacks = [
        [np.empty((*lead, *shape), f"i{dtype.itemsize}") for dtype, shape in layout]
        for layout in layouts
    ]

    def read(place: tuple[int, Member]) -> None:
        row, member = place
        expert, batch = find(member.expert), _Batch()
        for column, piece in enumerate(member.pieces):
            for projection, matrix in enumerate(expert[piece.slice].matrices):
                targets = [stack[row, column, ...] for stack in stacks[projection]]
                real = min(form.width, spec.width - piece.channel)  # the rest is padding
                empty, before, filled = (
                    matrix_shapes(spec.hidden, channels, count)[projection]
                    for channels in (0, piece.offset, real)
                )
                _plan_cut(batch, matrix, _Cut(empty, before, filled), targets)
        batch.run()

    for _ in in_parallel(read, enumerate(group.members), ranks):
        advance()
    matrices = [
        _matrix(
            encoding,
            [torch.from_numpy(a).view(t) for a, (t, _) in zip(arrays, layout, strict=True)],
        )
        for encoding, arrays, layout in zip(form.encodings, stacks, layouts, strict=True)
    ]
    biases = read_biases(group, find, spec) if spec.family.biased else None
    return Experts.of([member.slot for member in group.members], matrices, biases)


class _Batch:
    """One expert's reads, so that each file is opened once and neighbours share a system call."""

    def __init__(self) -> None:
        self._copies: dict[Path, list[tuple[StoredTensor, Sequence[int], np.ndarray]]]
        self._copies = defaultdict(list)
        self._afterwards: list[tuple[Callable[..., object], tuple[object, ...]]] = []

    def copy(self, stored: StoredTensor, corner: Sequence[int], out: np.ndarray) -> None:
        """Fill `out` with the part of `stored` that starts at `corner`."""
        self._copies[stored.path].append((stored, corner, out))

    def copy_start(self, stored: StoredTensor, out: np.ndarray) -> None:
        """Fill `out` with the first bytes of `stored`, whatever its shape."""
        self.copy(stored._replace(info=stored.info._replace(shape=out.shape)), [0], out)

    def then(self, step: Callable[..., object], *arguments: object) -> None:
        self._afterwards.append((step, arguments))

    def run(self) -> None:
        for path, copies in self._copies.items():
            with errors_at(path), TensorFile(path) as file:
                runs = []
                for (_, _, info), corner, out in copies:
                    if out.shape[1:] == info.shape[1:] and out.flags.c_contiguous:
                        row_bytes = prod(info.shape[1:]) * info.dtype.itemsize
                        runs.append((info.offset + corner[0] * row_bytes, out))
                    else:  # a short run of every row: too many for a system call each
                        whole = file.mapped(info).view(torch.uint8).numpy().view(out.dtype)
                        cut = (
                            slice(at, at + size) for at, size in zip(corner, out.shape, strict=True)
                        )
                        np.copyto(out, whole[tuple(cut)])
                file.read_into(runs)
        for step, arguments in self._afterwards:
            step(*arguments)


class _Cut(NamedTuple):
    """A run of a matrix's outputs or inputs, as `(out, in)` of three matrices."""

    empty: tuple[int, int]  # with none of those channels
    before: tuple[int, int]  # with those before the run
    filled: tuple[int, int]  # with the run's own, but for padding


def _plan_cut(batch: _Batch, matrix: StoredMatrix, cut: _Cut, targets: list[np.ndarray]) -> None:
    shapes = ([shape for _, shape in fields(matrix.encoding, *sizes)] for sizes in cut)
    is_trellis = isinstance(matrix.encoding, Trellis)
    parts = zip(matrix.tensors, targets, *shapes, strict=True)
    for field, (stored, out, empty, before, filled) in enumerate(parts):
        corner = [size - fixed for size, fixed in zip(before, empty, strict=True)]
        if not out.shape:
            _plan_multiplier(batch, matrix, out)
        elif is_trellis and field == 0:
            batch.copy(stored, corner, out)
            batch.then(check_codes, matrix, out)
        else:
            # Zero scales make the padded channels exactly zero, whatever the file holds there.
            if filled != out.shape:
                out.fill(0)
                out = out[tuple(map(slice, filled))]
            if is_trellis and stored.info.dtype != torch.float16:
                out[:] = read_vector(stored).view(torch.int16).numpy()[corner[0] :][: len(out)]
                continue
            batch.copy(stored, corner, out)
            bits = out.view(f"u{out.itemsize}")
            if is_trellis:
                batch.then(check_scales, stored, bits)
            else:
                batch.then(check_block_scales if field else check_codes, matrix, bits)
    if matrix.marker:
        batch.copy_start(matrix.marker, low_word := np.empty(1, "<u4"))
        batch.then(check_marker, matrix, low_word)


def _plan_multiplier(batch: _Batch, matrix: StoredMatrix, out: np.ndarray) -> None:
    stored = matrix.tensors[2]
    data = np.empty(stored.info.nbytes, np.uint8)

    def convert() -> None:
        value = torch.from_numpy(data).view(stored.info.dtype)
        out.view(np.float32)[...] = multiplier(matrix, value).item()

    batch.copy_start(stored, data)
    batch.then(convert)


def _matrix(encoding: Encoding, tensors: list[torch.Tensor]) -> Any:
    if isinstance(encoding, Trellis):
        trellis, suh, svh = tensors
        return Exl3Matrix(trellis, suh, svh, encoding.codebook)
    # 4-bit floats are never stored in slices.
    return (Nvfp4Matrix if encoding == NVFP4 else Mxfp4Matrix)(*(stack[:, 0] for stack in tensors))
