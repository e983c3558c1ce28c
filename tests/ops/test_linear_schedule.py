"""What the linear layers' schedule promises, at the sizes of real models."""

import pytest
import torch
import tvm_ffi

from sglang_laguna.ops.cuda import Card
from sglang_laguna.ops.linear_kernels import Arrivals, _schedule_fields, linear_kernels_for
from sglang_laguna.ops.linear_schedule import (
    SCRATCH_BYTES,
    LinearShape,
    choose_linear_schedule,
)
from tests.ops.linears import USUAL, linear_path

CARDS = [Card(132, 228 << 10, True), Card(170, 100 << 10, False), Card(48, 100 << 10, False)]
SHAPES = [
    LinearShape((72, 8, 8), 24, 4),
    LinearShape((24,), 72, 8),
    LinearShape((8, 8), 8, 1),
    LinearShape((2048,), 56, 6),
    LinearShape((1,) * 8, 416, 5),
]
ROWS = (1, 3, 8, 9, 16, 17, 64, 129, 500, 4096, 70000)


def fields_of(shape):
    """Uninitialised, so the pages are never touched."""
    outputs, step_bytes = 128 * shape.blocks, int(1024 * shape.bits)
    weights = (
        torch.empty(blocks, 2 * shape.input_blocks, step_bytes, dtype=torch.uint8)
        for blocks in shape.part_blocks
    )
    fields = {
        "parts": [{"weights": it, "codec": 0, "multiplier": 1.0} for it in weights],
        "suh": torch.empty(len(shape.part_blocks), 128 * shape.input_blocks, dtype=torch.float16),
        "svh": torch.empty(outputs),
        "targets": torch.empty(outputs, dtype=torch.int32),
        "bias": torch.empty(0),
    }
    return tvm_ffi.convert(fields)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_kernels_take_every_schedule_within_the_scratch(shape, request, monkeypatch):
    device = linear_path("emulated", request, monkeypatch).device
    module, fields = linear_kernels_for(device, USUAL).module, fields_of(shape)
    for card, rows, deterministic in (
        (c, n, d) for c in CARDS for n in ROWS for d in (False, True)
    ):
        schedule = choose_linear_schedule(shape, rows, card, deterministic, may_expand=False)
        given = _schedule_fields(schedule, card)
        assert module.scratch_bytes(fields, given, schedule.pass_rows) <= SCRATCH_BYTES


@pytest.mark.parametrize("card", CARDS, ids=str)
def test_a_lone_row_takes_one_launch_and_a_prefill_an_ordinary_gemm(card):
    for shape in SHAPES[:3]:
        methods = [choose_linear_schedule(shape, rows, card).method for rows in (1, 4, 4096)]
        assert methods == ["few_rows", "few_rows", "expanded"]


def test_deterministic_mode_cuts_the_depth_alike_for_every_batch():
    for shape in SHAPES:
        schedules = [choose_linear_schedule(shape, rows, CARDS[0], True) for rows in ROWS]
        assert len({(it.method, it.splits) for it in schedules}) == 1


def test_no_two_streams_count_splits_together():
    arrivals = Arrivals(torch.device("cpu"))
    for stream in range(100):
        counters = arrivals.of(stream)
        assert not counters.any()
        counters.fill_(1)
    assert arrivals.of(0).all()


def test_a_head_is_split_where_two_rows_would_leave_room_for_only_three_thread_blocks():
    head = LinearShape((784,), 24, 6, all_linear=True)
    assert [choose_linear_schedule(head, rows, CARDS[0]).splits for rows in (1, 2, 4)] == [1, 2, 1]
