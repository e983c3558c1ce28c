import random
from dataclasses import replace

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.ops import cuda
from sglang_laguna.ops.moe import fused_moe, hybrid_moe
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.workspace import Workspace
from tests.ops.cases import random_batch, small_layer

# Each pair is a build of its own.
FORMATS = [(3, torch.bfloat16), (2, torch.bfloat16), (4, torch.float16)]


@pytest.mark.parametrize(("bits", "dtype"), FORMATS)
def test_every_format_matches_float64(path, bits, dtype):
    weights = small_layer(bits=bits, hidden=256)
    path.check(weights, random_batch(weights, 5, dtype=dtype))


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_splits_and_routes(path, seed):
    draw = random.Random(seed)
    experts, slices = draw.randint(1, 6), draw.choice([1, 2, 3])
    weights = small_layer(
        num_experts=experts,
        hot_count=[0, experts, draw.randint(0, experts)][min(seed, 2)],
        hidden=draw.choice([128, 256, 384, 640]),
        width=slices * draw.choice([128, 384 if slices == 1 else 256]),
        slices=slices,
        seed=seed,
    )
    x, router, ids = random_batch(weights, draw.randint(1, 24), draw.randint(1, experts), seed)
    dropped = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) < 0.2
    path.check(
        weights, (x, router, ids.masked_fill(dropped, -1).to(draw.choice([torch.int, torch.long])))
    )


@pytest.mark.parametrize("rows", [*range(9, 65, 8), *range(65, 145, 16), *range(145, 194, 8)])
def test_every_tile_height(scheduled_path, rows):
    weights = small_layer(num_experts=2, hot_count=1, width=128, slices=1)
    scheduled_path.check(weights, random_batch(weights, rows))


@pytest.mark.parametrize("rows", range(17, 194, 16))
def test_every_portable_tile_height(scheduled_path, rows, monkeypatch):
    monkeypatch.setenv("LAGUNA_HYBRID_PORTABLE", "1")
    weights = small_layer(num_experts=2, hot_count=1, width=128, slices=1)
    scheduled_path.check(weights, random_batch(weights, rows))


@pytest.mark.parametrize("hot_count", [1, 5, 11])
def test_hot_work_spread_among_the_tails_is_all_done(scheduled_path, hot_count):
    weights = small_layer(num_experts=12, hot_count=hot_count)
    scheduled_path.check(weights, random_batch(weights, 9, top_k=12))


def test_a_batch_that_fills_the_chip_is_combined_in_wide_spans(scheduled_path):
    weights = small_layer(num_experts=2, hot_count=1, hidden=1536, width=128, slices=1)
    multiprocessors = cuda.kernels_for(scheduled_path.device, torch.bfloat16, 3).multiprocessors
    scheduled_path.check(weights, random_batch(weights, 32 * multiprocessors))


@pytest.mark.parametrize(
    "options",
    [
        MoeOptions(swiglu_limit=0.5),
        MoeOptions(routed_scale=2.5),
        MoeOptions(weight_on_input=True),
        MoeOptions(no_combine=True),
    ],
    ids=["swiglu_limit", "routed_scale", "weight_on_input", "no_combine"],
)
def test_options(path, options):
    weights = small_layer()
    x, router, ids = random_batch(weights, 3, top_k=3)
    ids[1, 1] = -1
    out = path.check(weights, (x, router, ids), options).float()
    plain = path.run(weights, (x, router, ids)).cpu()
    assert out.shape != plain.shape or (out - plain).norm() > 0.1 * plain.norm()


def test_enough_routes_for_several_planners(scheduled_path):
    weights = small_layer(num_experts=600, hot_count=200, width=128, slices=1)
    x, router, ids = random_batch(weights, 4, top_k=600)
    # Most routes are dropped, and the rest go to a few experts from all over the range.
    scheduled_path.check(weights, (x, router, (ids % 7 * 99).masked_fill(ids % 10 > 0, -1)))


def test_an_empty_batch(path):
    weights = small_layer()
    assert path.run(weights, random_batch(weights, 0)).shape == (0, weights.hidden)


def test_a_rank_without_experts_adds_nothing(path):
    weights = replace(small_layer(), hot=None, tail=None)
    assert not path.check(weights, random_batch(weights, 2)).any()


def test_strided_and_misaligned_inputs(scheduled_path):
    weights = small_layer()
    x, router, ids = (tensor.to(scheduled_path.device) for tensor in random_batch(weights, 3))
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    batch = (shifted, router.bfloat16(), ids.mT.contiguous().mT)
    scheduled_path.check(weights.to(scheduled_path.device), batch)


def test_deterministic_rows_ignore_the_rest_of_the_batch(scheduled_path):
    weights, options = small_layer(), MoeOptions(deterministic=True)
    batch = random_batch(weights, 150, top_k=3)
    scheduled_path.check(weights, batch, options)
    whole = scheduled_path.run(weights, batch, options)
    for part in (slice(7, 8), slice(0, 3), slice(100, 140)):
        alone = scheduled_path.run(weights, [tensor[part] for tensor in batch], options)
        assert torch.equal(alone, whole[part])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, router, ids: (x[:, :64], router, ids), r"x must be \[rows, 128\]"),
        (lambda x, router, ids: (x, router[:, :1], ids), r"must both be \[3, top_k\]"),
        (lambda x, router, ids: (x[:2], router, ids), r"must both be \[2, top_k\]"),
        (lambda x, router, ids: (x, router, ids.short()), "int32 or int64"),
        (lambda x, router, ids: (x, ids, ids), "must be floats"),
        (lambda x, router, ids: (x.to("meta"), router, ids), "x is on meta"),
    ],
)
def test_bad_inputs_are_refused(scheduled_path, spoil, message):
    weights = small_layer()
    batch = [tensor.to(scheduled_path.device) for tensor in random_batch(weights, 3)]
    with pytest.raises(LagunaError, match=message):
        hybrid_moe(*spoil(*batch), scheduled_path.prepare(weights))


def test_a_workspace_of_smaller_layers_is_refused(scheduled_path):
    workspace = Workspace([scheduled_path.prepare(small_layer())], max_rows=8, top_k=2)
    weights = small_layer(hidden=1024)
    batch = [tensor.to(scheduled_path.device) for tensor in random_batch(weights, 8)]
    with pytest.raises(LagunaError, match="made for other layers"):
        fused_moe(*batch, scheduled_path.prepare(weights), workspace)
