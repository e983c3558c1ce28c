"""What a layout says about an expert: its form, and where its tensors lie."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from math import prod
from typing import NamedTuple, TypeAlias

import torch

from sglang_laguna.checkpoint.nvfp4_layouts import Nvfp4Layout
from sglang_laguna.formats import mxfp4, nvfp4
from sglang_laguna.formats.encodings import NVFP4, Encoding, Trellis
from sglang_laguna.formats.exl3 import TILE
from sglang_laguna.formats.experts import padded
from sglang_laguna.storage.tensor_file import StoredTensor

Shape: TypeAlias = tuple[int, ...]


class StoredMatrix(NamedTuple):
    encoding: Encoding
    tensors: tuple[StoredTensor, ...]  # in the order of `fields`
    marker: StoredTensor | None = None  # holds a trellis's multiplier
    naming: Nvfp4Layout | None = None  # says what an NVFP4 global scale means


class StoredSlice(NamedTuple):
    """A whole expert on a run of the intermediate channels. An expert's slices add."""

    width: int  # padded to a multiple of 128, though 4-bit floats are stored without
    matrices: tuple[StoredMatrix, ...]  # any gate, up and down
    biases: tuple[StoredTensor, ...] = ()  # the whole expert's, for each of those


class SliceForm(NamedTuple):
    width: int
    encodings: tuple[Encoding, ...]


StoredExpert: TypeAlias = tuple[StoredSlice, ...]
ExpertForm: TypeAlias = tuple[SliceForm, ...]


def form_of(expert: StoredExpert) -> ExpertForm:
    return tuple(
        SliceForm(part.width, tuple(matrix.encoding for matrix in part.matrices)) for part in expert
    )


def matrices_of(experts: Iterable[StoredExpert]) -> Iterator[StoredMatrix]:
    return (matrix for expert in experts for part in expert for matrix in part.matrices)


def even_form(encoding: Encoding, width: int, slices: int = 1, matrices: int = 3) -> ExpertForm:
    return (SliceForm(width // slices, (encoding,) * matrices),) * slices


def is_hot(form: ExpertForm) -> bool:
    return not isinstance(form[0].encodings[0], Trellis)


@cache
def fields(encoding: Encoding, outputs: int, inputs: int) -> tuple[tuple[torch.dtype, Shape], ...]:
    """The type and shape of each tensor of one matrix, as `formats` orders them."""
    if isinstance(encoding, Trellis):
        tiles = inputs // TILE, outputs // TILE, int(TILE * encoding.bits)
        return (torch.int16, tiles), (torch.float16, (inputs,)), (torch.float16, (outputs,))
    codes = torch.uint8, (outputs, inputs // 2)
    if encoding == NVFP4:
        return codes, (torch.float8_e4m3fn, (outputs, inputs // nvfp4.GROUP)), (torch.float32, ())
    return codes, (torch.uint8, (outputs, inputs // mxfp4.GROUP))


def matrix_shapes(hidden: int, width: int, count: int) -> tuple[tuple[int, int], ...]:
    """`(out, in)` of each of an expert's `count` matrices. Down is the last."""
    return *[(width, hidden)] * (count - 1), (hidden, width)


def slice_bytes(form: SliceForm, hidden: int) -> int:
    shapes = matrix_shapes(padded(hidden), form.width, len(form.encodings))
    return sum(
        dtype.itemsize * prod(shape)
        for encoding, sizes in zip(form.encodings, shapes, strict=True)
        for dtype, shape in fields(encoding, *sizes)
    )
