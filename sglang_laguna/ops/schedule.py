"""How a batch runs: which kernel, what tiles, and where its scratch lies. All by rule."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import accumulate

from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.packing import BLOCK

# Staged inputs are 24 KB a route for Laguna-S, so a large batch reuses this much in turns.
REUSED_BYTES = 760 << 20
# Longer batches gain nothing more, since each expert already fills its tiles.
MAX_PASS_ROUTES = 81920
_ALIGNMENT = 256
_MAX_PLANNERS = 32
# The tiled kernels' two tiles. The short one leaves registers for a second thread block.
_SHORT_ROWS, _TALL_ROWS = 64, 192


class Method(IntEnum):
    """The product kernels, numbered as in `kernels/call.h`."""

    STREAM = 0
    TILED = 1
    HOPPER = 2


@dataclass(frozen=True)
class Problem:
    rows: int
    top_k: int
    experts: int
    hidden: int
    width: int
    slices: int
    has_tail: bool

    @classmethod
    def of(cls, layer: HybridLayer, rows: int, top_k: int) -> Problem:
        sizes = layer.num_experts, layer.hidden, layer.width, layer.slices
        return cls(rows, top_k, *sizes, has_tail=bool(layer.tail))

    @property
    def routes(self) -> int:
        return self.rows * self.top_k

    @property
    def staged_bytes(self) -> int:
        """A route's inputs of gate and up: each tail matrix has its own rotated copy."""
        return 2 * self.hidden * (2 * self.slices if self.has_tail else 1)


@dataclass(frozen=True)
class Schedule:
    problem: Problem
    method: Method
    tile_rows: int
    chunk_routes: int  # gate and up run on this many sorted routes at a time
    window_blocks: int  # down runs on this many blocks of outputs at a time

    @property
    def offsets(self) -> tuple[int, ...]:
        """Where each region starts, in the order of `kernels/binding.cc`."""
        return self._layout[0]

    @property
    def nbytes(self) -> int:
        return self._layout[1]

    @cached_property
    def _layout(self) -> tuple[tuple[int, ...], int]:
        problem, routes = self.problem, self.problem.routes
        chunks = _ceil_div(routes, self.chunk_routes)
        windows = _ceil_div(problem.hidden // BLOCK, self.window_blocks)
        capacity = self.chunk_routes + self.tile_rows if chunks > 1 else routes
        streamed = self.method is Method.STREAM
        regions = {
            "counts": 4 * _MAX_PLANNERS * problem.experts,
            "tail_tiles": 4,
            "tickets": 4 * (chunks + windows),
            "marks": 8 * (chunks + 1),
            "tiles": 16 * (routes // self.tile_rows + problem.experts),
            "seats": 16 * routes,
            "positions": 4 * routes,
            "scaled": 2 * problem.hidden * problem.rows,
            "row_factors": 4 * problem.rows,
            "input_factors": 4 * routes,
            "output_factors": 4 * routes,
            "activated": 2 * problem.width * routes,
            "projected": (4 if streamed else 2) * 2 * problem.width * capacity,
            "staged": problem.staged_bytes * capacity,
        }
        padded = (_ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in regions.values())
        *starts, end = accumulate(padded, initial=0)
        # Down's results take the place of the last two regions, which are dead by then.
        terms = 0 if streamed else 2 * problem.slices * self.window_blocks * BLOCK * routes
        return (*starts, starts[-2]), max(end, starts[-2] + terms)


@lru_cache(maxsize=4096)
def choose_schedule(problem: Problem, hopper: bool, deterministic: bool = False) -> Schedule:
    tiled = Method.HOPPER if hopper else Method.TILED
    # Streaming adds with atomics. One fixed tile keeps a row's bits the same in any batch.
    if deterministic:
        return tiled_schedule(problem, Method.TILED, _SHORT_ROWS)
    rows = problem.routes / problem.experts
    if rows <= 8 and problem.routes * (problem.staged_bytes + 8 * problem.width) <= REUSED_BYTES:
        return stream_schedule(problem, 8 if rows <= 5 else 16)
    # Counts scatter about their mean, and a second tile decodes the expert again.
    tile_rows = _SHORT_ROWS if rows + rows**0.5 <= _SHORT_ROWS else _TALL_ROWS
    return tiled_schedule(problem, tiled, tile_rows)


def most_pass_rows(top_k: int) -> int:
    return max(1, MAX_PASS_ROUTES // top_k)


def scratch_bound(problem: Problem) -> int:
    """Bytes enough for any schedule of up to this many rows."""
    whole = stream_schedule(problem, 8)
    kept, reused = whole.offsets[-1], whole.nbytes - whole.offsets[-1]
    terms = 2 * problem.slices * problem.hidden * problem.routes
    overhang = _TALL_ROWS * (problem.staged_bytes + 4 * problem.width)
    counters = 16 * _ALIGNMENT
    return kept + counters + min(max(reused, terms), REUSED_BYTES + 2 * overhang)


def stream_schedule(problem: Problem, tile_rows: int) -> Schedule:
    return Schedule(problem, Method.STREAM, tile_rows, problem.routes, problem.hidden // BLOCK)


def tiled_schedule(
    problem: Problem, method: Method, tile_rows: int, reused_bytes: int = REUSED_BYTES
) -> Schedule:
    routes = problem.routes
    chunks = _ceil_div(routes * (problem.staged_bytes + 4 * problem.width), reused_bytes)
    chunk_routes = max(_ceil_div(routes, chunks), tile_rows)
    # A thread block takes two blocks of outputs.
    pairs, pair_bytes = _ceil_div(problem.hidden, 2 * BLOCK), routes * problem.slices * 4 * BLOCK
    windows = _ceil_div(pairs, max(1, reused_bytes // pair_bytes))
    window_blocks = min(2 * _ceil_div(pairs, windows), problem.hidden // BLOCK)
    return Schedule(problem, method, tile_rows, chunk_routes, window_blocks)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
