import re
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sglang_laguna.ops import cuda, jit
from sglang_laguna.ops.layer import pack_layer
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.schedule import HOPPER_SHORT_ROWS, Problem, choose_schedule, largest_batches
from sglang_laguna.ops.workspace import Workspace
from tests.ops.cases import layer_with

CPU = torch.device("cpu")
LAGUNA_S = Problem(1, top_k=10, experts=256, shared_inputs=False, any_linear=False)


@pytest.mark.parametrize(
    ("rows", "hopper", "method"),
    [(1, True, "decode"), (16, True, "stream"), (8192, True, "hopper"), (8192, False, "tiled")],
)
def test_the_row_count_and_the_card_choose_the_kernel(rows, hopper, method):
    assert choose_schedule(replace(LAGUNA_S, rows=rows), hopper).method == method


@pytest.mark.parametrize(
    ("names", "sizes", "top_k", "most"),
    [
        (["K4-mul1"], (3072, 1024), 10, 4),
        (["nvfp4"], (3072, 1024), 10, 4),
        (["nvfp4", "K3-mcg"], (3072, 1024), 10, 2),
        (["K4-mul1"], (2048, 512), 8, 8),
        (["K3-mcg"], (2048, 512), 8, 6),
    ],
)
def test_mcg_leaves_two_launches_for_streaming_sooner(names, sizes, top_k, most):
    weights = layer_with(*(((expert,), name, 128) for expert, name in enumerate(names)))
    problem = replace(Problem.of(pack_layer(weights, CPU), 1, top_k), experts=256, sizes=sizes)
    schedules = (choose_schedule(replace(problem, rows=rows), True) for rows in (most, most + 1))
    assert [it.method for it in schedules] == ["decode", "stream"]


def test_the_rule_knows_the_height_of_hoppers_short_tile():
    """The binding refuses other heights that differ from its own, but is never given this one."""
    height = re.search(r"kHopperShortRows = (\d+)", (jit.SOURCES / "call.h").read_text())
    assert int(height[1]) == HOPPER_SHORT_ROWS


@pytest.mark.parametrize("rows", [64, 256, 1024, 8192])
def test_under_ep_a_rank_goes_by_its_own_rows(rows):
    whole = replace(LAGUNA_S, rows=rows)
    rank = replace(whole, experts=32, ep_size=8)
    assert choose_schedule(rank, True) == choose_schedule(whole, True)


@pytest.mark.parametrize(
    ("tail", "shared", "rows", "mebibytes"),
    [("K3-mcg", False, 256, 128), ("K3-mcg", False, 8192, 1024), ("K4-mul1", True, 8192, 768)],
)
def test_laguna_s_workspace(scheduled_path, tail, shared, rows, mebibytes):
    groups = ((0, 1), tail, 1024, 2), *([] if shared else [((2,), "nvfp4", 1024)])
    weights = replace(layer_with(*groups, hidden=3072, shared=shared), num_experts=256)
    assert Workspace([scheduled_path.prepare(weights)], rows, 10).nbytes <= mebibytes << 20


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    top_k=st.integers(1, 10),
    rows=st.lists(st.integers(1, 8192), min_size=2, max_size=2).map(sorted),
    experts=st.integers(3, 4096),
    hidden_blocks=st.integers(1, 5),
    slices=st.integers(1, 3),
    reused_bytes=st.integers(100_000, 100_000_000),
    tail=st.sampled_from(["K3-mcg", "K4-mul1"]),
    ep_size=st.sampled_from([1, 8]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_a_workspace_holds_every_smaller_batch(
    scheduled_path, top_k, rows, experts, hidden_blocks, slices, reused_bytes, tail, ep_size, flags
):
    shared, int8, deterministic = flags
    groups = ((0, 1), tail, 128 * slices, slices), ((2,), "nvfp4", 128)
    weights = layer_with(*groups, hidden=128 * hidden_blocks, shared=shared)
    layer = scheduled_path.prepare(replace(weights, num_experts=experts))
    kernels = cuda.kernels_for(layer)

    def fields(schedule):
        return layer.kernel_fields, kernels.fields(replace(schedule, reused_bytes=reused_bytes))

    planned = largest_batches(Problem.of(layer, rows[1], top_k))
    size = max(kernels.module.workspace_bytes(*fields(s), most, top_k) for most, s in planned)
    options = MoeOptions(deterministic=deterministic, int8=int8, ep_size=ep_size)
    schedule = kernels.schedule(layer, rows[0], top_k, options)
    assert kernels.module.workspace_layout(*fields(schedule), rows[0], top_k)["bytes"] <= size


def test_a_tensor_of_another_type_is_refused_by_name(scheduled_path):
    layer = scheduled_path.prepare(layer_with(((0, 1), "K4-mul1", 128)))
    spoiled = replace(layer, tail=replace(layer.tail, down_in=layer.tail.down_in.to(torch.int16)))
    with pytest.raises(ValueError, match="down_in"):
        Workspace([spoiled], 1, 1)
