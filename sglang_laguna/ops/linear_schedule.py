"""How a linear layer's batch runs: which kernels, and how the depth is shared out. By estimate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from sglang_laguna.ops.cuda import Card
from sglang_laguna.ops.packing import BLOCK
from sglang_laguna.ops.schedule import HOPPER_SHORT_ROWS, SHORT_ROWS

SCRATCH_BYTES = 128 << 20
# As in `kernels/call.h` and `kernels/linear/product.h`.
_HEIGHTS = {"hopper": (32, HOPPER_SHORT_ROWS, 64, 128, 184), "tiled": (32, SHORT_ROWS, 128)}
LIMB_ROWS, FEW_ROWS = 4, 16
SPLIT_BLOCKS = 2048  # the most blocks of outputs, times tiles, whose splits can be counted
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
        chosen = fastest(_tiled(shape, SHORT_ROWS, "tiled", card), SHORT_ROWS)
        return _in_passes("tiled", shape, rows, chosen.splits, min(rows, chosen.tile_rows))
    method: LinearMethod = "hopper" if card.is_hopper else "tiled"
    expanded = [LinearSchedule("expanded", rows)] if may_expand else []
    tiled = _tiled(shape, rows, method, card)
    return fastest([*_few_rows(shape, rows), *tiled, *expanded], rows)


def estimate_us(schedule: LinearSchedule, shape: LinearShape, rows: int, card: Card) -> float:
    """Fitted to a sweep of schedules on an H200. Only the order of the estimates matters."""
    if schedule.method == "few_rows":
        return _few_rows_us(schedule, shape, rows, card)
    if schedule.method == "expanded":
        squares = shape.blocks * shape.input_blocks / card.multiprocessors  # of 128 x 128 weights
        return 6.1 + squares * (1.65 + 0.005 * max(rows, 200))
    return _tiles_us(schedule, shape, rows, card)


def _few_rows_us(schedule: LinearSchedule, shape: LinearShape, rows: int, card: Card) -> float:
    splits, tile_rows = schedule.splits, schedule.tile_rows
    room = card.shared_bytes // _few_rows_bytes(shape, tile_rows, splits)
    turns = _ceil_div(_ceil_div(rows, tile_rows) * shape.blocks * splits, card.multiprocessors)
    waves = _ceil_div(turns, min(room, 4 if tile_rows <= 8 else 2))
    in_limbs = shape.all_linear and tile_rows <= LIMB_ROWS
    square = 0.46 if in_limbs else 0.53 + 0.021 * max(tile_rows - 8, 0)
    if in_limbs and room < min(turns, 4):  # too few thread blocks to keep the memory busy
        square *= 1.1
    share = _ceil_div(shape.input_blocks, splits) * square + 0.033 * tile_rows
    return 1.85 * waves + 1.4 * (splits > 1) + turns * share


def _tiles_us(schedule: LinearSchedule, shape: LinearShape, rows: int, card: Card) -> float:
    height = min(it for it in _HEIGHTS[schedule.method] if it >= schedule.tile_rows)
    items = _ceil_div(rows, schedule.tile_rows) * shape.pairs * schedule.splits
    depth, count = _ceil_div(shape.input_blocks, schedule.splits), card.multiprocessors
    terms = shape.blocks * schedule.splits + 1.5 * len(shape.part_blocks) * shape.input_blocks
    around = 6.6 + 0.013 * rows * terms / count
    if schedule.method == "tiled":
        waves = _ceil_div(items, count * (2 if height <= SHORT_ROWS else 1))
        return around + waves * (0.8 + depth * (2.1 + 0.006 * height))
    # The tall kernel halves the items of a last wave that would leave most of the card idle.
    halved = height > HOPPER_SHORT_ROWS and 0 < items % count <= count / 2
    # The short one needs two thread blocks to keep a multiprocessor busy.
    turns = max(_ceil_div(items, count) - 0.45 * halved, 1.25 * (height <= HOPPER_SHORT_ROWS))
    return around + turns * (0.4 + depth * (0.81 + 0.0077 * height))


def _few_rows(shape: LinearShape, rows: int) -> Iterator[LinearSchedule]:
    tiles = _ceil_div(rows, FEW_ROWS)
    tile_rows = _ceil_div(rows, tiles)
    for splits in _splits(shape) if tiles * shape.blocks <= SPLIT_BLOCKS else ():
        partials = 4 * BLOCK * tiles * tile_rows * splits * shape.blocks
        shared = _few_rows_bytes(shape, tile_rows, splits)
        if shared <= _MOST_SHARED_BYTES and partials <= SCRATCH_BYTES:
            yield LinearSchedule("few_rows", rows, splits, tile_rows)


def _few_rows_bytes(shape: LinearShape, tile_rows: int, splits: int) -> int:
    """No less than `kernels/decode/room.h` needs of shared memory, with the driver's share."""
    rings = int(min(max(shape.bits, 2.25), 4) * 8192)
    row_bytes = (4 if tile_rows <= LIMB_ROWS else 2) * BLOCK  # limbs may be a pair's
    return rings + 1280 + (row_bytes * tile_rows + 128) * _ceil_div(shape.input_blocks, splits)


def _tiled(
    shape: LinearShape, rows: int, method: LinearMethod, card: Card
) -> Iterator[LinearSchedule]:
    for height in _HEIGHTS[method]:
        tiles = _ceil_div(rows, height)
        tile_rows = _ceil_div(rows, tiles)
        # More would only add terms, and a server chooses anew for each length of prompt.
        for splits in _splits(shape)[: _ceil_div(3 * card.multiprocessors, tiles * shape.pairs)]:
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
