"""How a linear layer's batch runs: which kernels, and how the depth is shared out. By estimate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Literal

from sglang_laguna.ops.cuda import Card
from sglang_laguna.ops.packing import BLOCK
from sglang_laguna.ops.schedule import HOPPER_SHORT_ROWS, SHORT_ROWS

SCRATCH_BYTES = 128 << 20
# As in `kernels/call.h` and `kernels/linear/product.h`.
_HEIGHTS = {"hopper": (32, HOPPER_SHORT_ROWS, 64, 128, 184), "tiled": (32, SHORT_ROWS, 128)}
LIMB_ROWS, FEW_ROWS, FEW_TILES = 4, 16, 8
_MOST_SHARED_BYTES = 100 << 10  # of a thread block, on any card
_MOST_SPLITS = 24

LinearMethod = Literal["few_rows", "tiled", "hopper", "expanded"]


@dataclass(frozen=True)
class LinearShape:
    part_blocks: tuple[int, ...]  # of 128 outputs
    input_blocks: int
    bits: float  # the highest rate
    all_linear: bool = False  # every part's codebook

    @property
    def blocks(self) -> int:
        return sum(self.part_blocks)

    @property
    def pairs(self) -> int:
        return sum(_ceil_div(blocks, 2) for blocks in self.part_blocks)


@dataclass(frozen=True)
class LinearSchedule:
    method: LinearMethod
    pass_rows: int  # a longer batch runs in several passes, which bounds the scratch
    splits: int = 1
    tile_rows: int = 0
    in_limbs: bool = False  # the rows are fixed point, for an int8 MMA


@lru_cache(maxsize=4096)
def choose_linear_schedule(
    shape: LinearShape,
    rows: int,
    card: Card,
    deterministic: bool = False,
    may_expand: bool = True,
) -> LinearSchedule:
    def fastest(schedules: Iterable[LinearSchedule], rows: int) -> LinearSchedule:
        return min(schedules, key=lambda it: estimate_us(it, shape, rows, card))

    # A row's bits depend on the kernel and the splits, so one size of batch chooses for all.
    if deterministic:
        chosen = fastest(_tiled(shape, SHORT_ROWS, "tiled", _HEIGHTS["tiled"]), SHORT_ROWS)
        return _in_passes("tiled", shape, rows, chosen.splits, min(rows, chosen.tile_rows))
    method: LinearMethod = "hopper" if card.is_hopper else "tiled"
    expanded = [LinearSchedule("expanded", rows)] if may_expand else []
    tiled = _tiled(shape, rows, method, _HEIGHTS[method])
    return fastest([*_few_rows(shape, rows), *tiled, *expanded], rows)


def estimate_us(schedule: LinearSchedule, shape: LinearShape, rows: int, card: Card) -> float:
    """Fitted to an H200. A *unit* is 128 x 128 weights, and its time that of one multiprocessor."""
    splits, tile_rows, multiprocessors = schedule.splits, schedule.tile_rows, card.multiprocessors
    if schedule.method == "expanded":
        units = shape.blocks * shape.input_blocks / multiprocessors
        return 7 + units * (1.6 + 0.0054 * max(rows, 180))
    tiles, depth = _ceil_div(rows, tile_rows), _ceil_div(shape.input_blocks, splits)
    if schedule.method == "few_rows":
        turns = _ceil_div(tiles * shape.blocks * splits, multiprocessors)
        unit = 0.43 + 0.012 * tile_rows + 0.07 * (tile_rows > 8)
        if 2 * _few_rows_bytes(shape, tile_rows, splits) > card.shared_bytes:
            unit *= 1.3
        return 2.4 + (splits > 1) * (0.9 + 0.03 * splits) + turns * (0.15 + depth * unit)
    height = min(it for it in _HEIGHTS[schedule.method] if it >= tile_rows)
    turns = _ceil_div(tiles * shape.pairs * splits, multiprocessors)
    unit = max(0.5 + 0.0028 * height, 0.0066 * height) * (1.5 if schedule.method == "tiled" else 1)
    terms = rows * shape.blocks * splits / multiprocessors
    return 6.5 + turns * (0.5 + 2 * depth * unit) + 0.012 * terms


def _few_rows(shape: LinearShape, rows: int) -> Iterator[LinearSchedule]:
    tiles = _ceil_div(rows, FEW_ROWS)
    tile_rows = _ceil_div(rows, tiles)
    in_limbs = shape.all_linear and tile_rows <= LIMB_ROWS
    for splits in _splits(shape) if tiles <= FEW_TILES else ():
        partials = 4 * BLOCK * tiles * tile_rows * splits * shape.blocks
        if (
            _few_rows_bytes(shape, tile_rows, splits) <= _MOST_SHARED_BYTES
            and partials <= SCRATCH_BYTES
        ):
            yield LinearSchedule("few_rows", rows, splits, tile_rows, in_limbs)


def _few_rows_bytes(shape: LinearShape, tile_rows: int, splits: int) -> int:
    """No less than `kernels/decode/room.h` takes of shared memory, with the driver's share."""
    rings = int(max(shape.bits, 3) * 6144)
    return rings + 1280 + (2 * BLOCK * tile_rows + 128) * _ceil_div(shape.input_blocks, splits)


def _tiled(
    shape: LinearShape, rows: int, method: LinearMethod, heights: Iterable[int]
) -> Iterator[LinearSchedule]:
    for height, splits in product(heights, _splits(shape)):
        tile_rows = _ceil_div(rows, _ceil_div(rows, height))
        if tile_rows * _row_bytes(shape, splits) <= SCRATCH_BYTES:
            yield _in_passes(method, shape, rows, splits, tile_rows)


def _splits(shape: LinearShape) -> range:
    return range(1, min(shape.input_blocks, _MOST_SPLITS) + 1)


def _in_passes(
    method: LinearMethod, shape: LinearShape, rows: int, splits: int, tile_rows: int
) -> LinearSchedule:
    most = max(1, SCRATCH_BYTES // (_row_bytes(shape, splits) * tile_rows)) * tile_rows
    return LinearSchedule(method, min(rows, most), splits, tile_rows)


def _row_bytes(shape: LinearShape, splits: int) -> int:
    """More than `kernels/linear/binding.cc` lays out for one row of a tile."""
    return BLOCK * (3 * len(shape.part_blocks) * shape.input_blocks + 2 * splits * shape.blocks)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
