"""The trellis search on a GPU. `kernels/search/` takes any codebook, as a table of its values."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import STATE_BITS, Codebook
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.ops.cuda import card_arch, current_stream
from sglang_laguna.ops.lone_libraries import lone_library
from sglang_laguna.ops.toolkit import find_nvcc

_FOLDER = "search"
# A weight past this many times the largest value would cost fp16 the other weights' errors.
_REACH = 1.5


def gpu_search(tiles: torch.Tensor, encoding: Trellis) -> torch.Tensor:
    device, width = tiles.device, encoding.codebook.weights_a_state
    kernels, half_bits = lone_library(device, _FOLDER), int(2 * encoding.bits)
    table, tiles = _table(encoding.codebook, device), tiles.float().contiguous()
    blocks = min(len(tiles), resident_tiles(device))
    history = tiles.new_empty(blocks, kernels.history_size(width, half_bits), dtype=torch.float16)
    states = tiles.new_empty(len(tiles), tiles.shape[1] // width, dtype=torch.int32)
    kernels.search(tiles, *table, half_bits, history, states, current_stream(device))
    return states


def resident_tiles(device: torch.device) -> int:
    """A tile takes a whole multiprocessor's registers."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def require_gpu_search(device: torch.device) -> None:
    try:
        find_nvcc(card_arch(device))
    except LagunaError as error:
        raise LagunaError(
            f"cannot encode on this GPU. {error} This package's `convert` extra brings an nvcc. "
            'Or encode on the CPU, with CUDA_VISIBLE_DEVICES="".'
        ) from error


def build_gpu_search(device: torch.device) -> None:
    lone_library(device, _FOLDER)


class _Table(NamedTuple):
    values: torch.Tensor  # float16 [weights a state, 65536]
    scale: float  # a power of two, which brings their deviation near 1 without rounding
    reach: float


@cache
def _table(codebook: Codebook, device: torch.device) -> _Table:
    values = codebook.values().float().view(1 << STATE_BITS, -1).T
    scale = 2.0 ** -round(math.log2(values.std().item()))
    reach = _REACH * scale * values.abs().max().item()
    return _Table((values * scale).half().contiguous().to(device), scale, reach)
