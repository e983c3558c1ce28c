from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_laguna.ops.schedule import (
    Method,
    Problem,
    choose_schedule,
    scratch_bound,
)


def laguna_s(rows):
    return Problem(rows, top_k=10, experts=256, hidden=3072, width=1024, slices=2, has_tail=True)


@pytest.mark.parametrize(("rows", "limit"), [(256, 128 << 20), (8192, 1 << 30)])
def test_laguna_s_workspace(rows, limit):
    assert scratch_bound(laguna_s(rows)) <= limit


@pytest.mark.parametrize(
    ("rows", "hopper", "method"),
    [(1, True, Method.STREAM), (8192, True, Method.HOPPER), (8192, False, Method.TILED)],
)
def test_the_row_count_and_the_card_choose_the_kernel(rows, hopper, method):
    assert choose_schedule(laguna_s(rows), hopper).method is method


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    top_k=st.integers(1, 10),
    rows=st.lists(st.integers(1, 8192), min_size=2, max_size=2).map(sorted),
    experts=st.integers(1, 4096),
    hidden_blocks=st.integers(1, 64),
    slice_blocks=st.integers(1, 48),
    slices=st.integers(1, 4),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_a_workspace_holds_every_smaller_batch(
    top_k, rows, experts, hidden_blocks, slice_blocks, slices, flags
):
    has_tail, hopper, deterministic = flags
    sizes = experts, 128 * hidden_blocks, 128 * slice_blocks * slices, slices, has_tail
    planned = Problem(rows[1], top_k, *sizes)
    schedule = choose_schedule(replace(planned, rows=rows[0]), hopper, deterministic)
    assert schedule.nbytes <= scratch_bound(planned)
