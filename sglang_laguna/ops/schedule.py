"""How a batch runs: which kernel, what tiles, and how its inputs are staged. All by rule."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.quant_info import PackedTail

# Staged inputs are 24 KB a route for Laguna-S, so a large batch reuses this much in turns.
REUSED_BYTES = 760 << 20
# Longer batches gain nothing more, since each expert already fills its tiles.
MAX_PASS_ROUTES = 81920
# As in `kernels/call.h`. The tiled kernels' short tile leaves registers for a second thread block.
STREAM_ROWS, SHORT_ROWS, TALL_ROWS = 8, 64, 192
HOPPER_SHORT_ROWS = 56
DECODE_ROUTES = 64
# In one projection of all routes. With more, streaming's leaner loop makes up for its launches.
_MOST_DECODED_WEIGHTS = 1 << 27
# It does so sooner for mcg and 3inst, which take the most instructions a weight.
_MOST_NONLINEAR_WEIGHTS, _MOST_NONLINEAR_ROUTES = 1 << 26, 48
# Mean rows an expert. Up to here, sorting the routes costs more than decoding some experts twice.
_MOST_UNSORTED_ROWS = 0.1
# A whole row of inputs lies in shared memory.
_MOST_DECODED_CHANNELS = 7168
# Mean rows an expert. Above it, too many experts are decoded twice.
_MOST_STREAMED_ROWS = 6
# A linear codebook takes twice the MMAs from five rows on. Hopper's short tile is then faster.
_MOST_STREAMED_LINEAR_ROWS = 3.7
# It is so sooner with several rates, for which streaming has a slower loop. Pairs make up for that.
_MOST_STREAMED_MIXED_ROWS = 2.6
# Streaming has no chunks, so its workspace grows with the routes.
_MOST_STREAMED_ROUTES = 8192
# Up to here, not waiting for the plan saves more than staging a route at a time costs.
_FEW_ROUTES = 400
# The plan keeps two runs an expert in shared memory.
_MOST_INT8_EXPERTS = 2048

Method = Literal["decode", "stream", "tiled", "hopper"]
Staging = Literal["by_token", "by_route", "by_position", "in_tiles"]  # see `kernels/call.h`


@dataclass(frozen=True)
class Problem:
    rows: int
    top_k: int
    experts: int  # this rank's
    shared_inputs: bool
    any_linear: bool
    ep_size: float = 1
    several_rates: bool = False
    any_pair: bool = False
    has_tail: bool = True
    sizes: tuple[int, int] = (0, 0)  # hidden and width
    padded: bool = False  # `rows` is then a guess

    @classmethod
    def of(
        cls, layer: HybridLayer, rows: int, top_k: int, ep_size: float = 1, padded: bool = False
    ) -> Problem:
        tail = layer.tail
        return cls(
            rows,
            top_k,
            layer.num_experts,
            shared_inputs=tail.shared_inputs if isinstance(tail, PackedTail) else not tail,
            any_linear=layer.any_linear,
            ep_size=ep_size,
            several_rates=layer.several_rates,
            any_pair=layer.any_pair,
            has_tail=bool(tail),
            sizes=(layer.stored_hidden, layer.width),
            padded=padded,
        )

    @property
    def routes(self) -> int:
        return self.rows * self.top_k

    @property
    def mean_rows(self) -> float:
        return self.routes / (self.experts * self.ep_size)

    @property
    def most_decoded_rows(self) -> int:
        """The largest batch that two launches take."""
        if self.padded or max(self.sizes) > _MOST_DECODED_CHANNELS:
            return 0
        weights, routes = _MOST_DECODED_WEIGHTS, DECODE_ROUTES
        if self.has_tail and not self.any_linear:
            weights, routes = _MOST_NONLINEAR_WEIGHTS, _MOST_NONLINEAR_ROUTES
        return min(weights // max(self.sizes[0] * self.sizes[1], 1), routes) // self.top_k

    @property
    def allows_int8(self) -> bool:
        return self.any_linear and self.experts <= _MOST_INT8_EXPERTS


@dataclass(frozen=True)
class Schedule:
    method: Method
    tile_rows: int
    staging: Staging
    int8: bool = False
    reused_bytes: int = REUSED_BYTES


# Their thread blocks make their own inputs. The first gives every route a tile, and so sorts none.
DECODE_APART, DECODE = Schedule("decode", 1, "by_route"), Schedule("decode", 4, "by_route")


@lru_cache(maxsize=4096)
def choose_schedule(
    problem: Problem, hopper: bool, deterministic: bool = False, int8: bool = False
) -> Schedule:
    # Streaming adds with atomics. One fixed tile keeps a row's bits the same in any batch.
    if deterministic:
        return tiled_schedule(problem, "tiled", SHORT_ROWS)
    rows = problem.mean_rows
    if problem.rows <= problem.most_decoded_rows and rows <= 1:
        distinct = problem.rows == 1 or rows <= _MOST_UNSORTED_ROWS
        return DECODE_APART if distinct and problem.ep_size == 1 else DECODE
    most: float = _MOST_STREAMED_ROWS
    if hopper and problem.any_linear:
        mixed = problem.several_rates and not problem.any_pair
        most = _MOST_STREAMED_MIXED_ROWS if mixed else _MOST_STREAMED_LINEAR_ROWS
    if rows <= most and problem.routes <= _MOST_STREAMED_ROUTES:
        return stream_schedule(problem)
    method: Method = "hopper" if hopper else "tiled"
    # Counts scatter about their mean, and a second tile decodes the expert again.
    if rows + rows**0.5 <= (HOPPER_SHORT_ROWS if hopper else SHORT_ROWS):
        return tiled_schedule(problem, method, SHORT_ROWS)
    # Only tall tiles wait for the tensor cores, so only they gain from int8.
    return tiled_schedule(problem, method, TALL_ROWS, int8 and problem.allows_int8)


def stream_schedule(problem: Problem) -> Schedule:
    if problem.shared_inputs:
        return Schedule("stream", STREAM_ROWS, "by_token")
    by_route = problem.any_linear or problem.routes <= _FEW_ROUTES
    return Schedule("stream", STREAM_ROWS, "by_route" if by_route else "in_tiles")


def tiled_schedule(
    problem: Problem, method: Method, tile_rows: int, int8: bool = False
) -> Schedule:
    if problem.shared_inputs:
        return Schedule(method, tile_rows, "by_token", int8)
    return Schedule(method, tile_rows, "by_position" if int8 else "in_tiles", int8)


def largest_batches(problem: Problem) -> list[tuple[int, Schedule]]:
    """Every schedule that up to this many rows can get, at any EP size, with its most rows."""
    decoded = min(problem.rows, problem.most_decoded_rows)
    batches = [(decoded, DECODE)] if decoded else []
    for routes in (_FEW_ROUTES, _MOST_STREAMED_ROUTES):
        if rows := min(problem.rows, routes // problem.top_k):
            # A padded batch's schedule goes by its live rows, and its workspace by all of them.
            schedule = stream_schedule(replace(problem, rows=rows))
            batches.append((problem.rows if problem.padded else rows, schedule))
    shapes = [(SHORT_ROWS, False), (TALL_ROWS, False), (TALL_ROWS, problem.allows_int8)]
    methods: list[Method] = ["tiled", "hopper"]
    tiled = [tiled_schedule(problem, method, *shape) for method in methods for shape in shapes]
    return batches + [(problem.rows, schedule) for schedule in tiled]


def most_pass_rows(top_k: int) -> int:
    return max(1, MAX_PASS_ROUTES // top_k)
