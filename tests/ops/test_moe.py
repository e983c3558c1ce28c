import random
from dataclasses import replace

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.activation import Activation
from sglang_laguna.ops import cuda
from sglang_laguna.ops.moe import fused_moe, hybrid_moe
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.workspace import Workspace
from tests.ops.cases import layer_with, random_batch, small_layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_both_dtypes_match_float64(path, dtype):
    weights = small_layer(hidden=256)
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
    weights = layer_with(((0,), "K3-mcg K4-mul1 K2.5-mul1", 128), ((1,), "nvfp4", 128))
    scheduled_path.check(weights, random_batch(weights, rows))


@pytest.mark.parametrize("rows", [30, 48, 75, 96, 120, 140, 150, 176, 190])
def test_every_int8_tile_height(int8_path, rows):
    weights = layer_with(((0,), "K4-mul1", 128))
    int8_path.check(weights, random_batch(weights, rows, top_k=1))


@pytest.mark.parametrize("rows", [3, 45, 140, 180])
@pytest.mark.parametrize("shared", [False, True])
def test_the_shapes_for_100_kb_of_shared_memory(scheduled_path, rows, shared):
    weights = layer_with(((0, 2), "K4-mul1", 128), ((1,), "nvfp4", 128), hidden=256, shared=shared)
    kernels = cuda.kernels_for(scheduled_path.prepare(weights))
    card = replace(kernels.card, shared_bytes=100 << 10, is_hopper=False)
    cuda._loaded[scheduled_path.device] = [replace(kernels, card=card)]
    scheduled_path.check(weights, random_batch(weights, rows, top_k=3))


@pytest.mark.parametrize("rows", range(17, 194, 16))
def test_every_portable_tile_height(scheduled_path, rows, monkeypatch):
    monkeypatch.setenv("LAGUNA_HYBRID_PORTABLE", "1")
    weights = layer_with(((0,), "K3-mcg K4-mul1 K2.5-mul1", 128), ((1,), "nvfp4", 128))
    scheduled_path.check(weights, random_batch(weights, rows))


@pytest.mark.parametrize("hot_count", [1, 5, 11])
def test_hot_work_spread_among_the_tails_is_all_done(scheduled_path, hot_count):
    weights = small_layer(num_experts=12, hot_count=hot_count)
    scheduled_path.check(weights, random_batch(weights, 9, top_k=12))


@pytest.mark.parametrize("shared", [False, True])
def test_a_batch_that_fills_the_chip_is_combined_in_wide_spans(scheduled_path, shared):
    weights = layer_with(((0, 2), "K3-mcg", 128), ((1,), "nvfp4", 128), hidden=1536, shared=shared)
    multiprocessors = cuda.kernels_for(scheduled_path.prepare(weights)).card.multiprocessors
    scheduled_path.check(weights, random_batch(weights, 32 * multiprocessors))


@pytest.mark.parametrize(
    "options",
    [
        MoeOptions(Activation(limit=0.5)),
        MoeOptions(Activation(limit=7, sharpness=1.702, offset=1)),
        MoeOptions(routed_scale=2.5),
        MoeOptions(weight_on_input=True),
        MoeOptions(no_combine=True),
    ],
    ids=["swiglu_limit", "activation", "routed_scale", "weight_on_input", "no_combine"],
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


def test_an_empty_batch(scheduled_path):
    weights = small_layer()
    assert scheduled_path.run(weights, random_batch(weights, 0)).shape == (0, weights.hidden)


def test_a_rank_without_experts_adds_nothing(scheduled_path):
    weights = replace(small_layer(), hot=(), tail=())
    assert not scheduled_path.check(weights, random_batch(weights, 2)).any()


def test_strided_and_misaligned_inputs(scheduled_path):
    weights = small_layer()
    x, router, ids = (tensor.to(scheduled_path.device) for tensor in random_batch(weights, 3))
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    batch = (shifted, router.bfloat16(), ids.mT.contiguous().mT)
    scheduled_path.check(weights.to(scheduled_path.device), batch)


@pytest.mark.parametrize("shared", [False, True])
def test_deterministic_rows_ignore_the_rest_of_the_batch(scheduled_path, shared):
    groups = ((0, 3), "K3-mcg", 256, 2), ((1,), "nvfp4", 256), ((2,), "K4-mul1", 256)
    weights, options = layer_with(*groups, shared=shared), MoeOptions(deterministic=True)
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
    """The batch is large, since the room for a few tokens grows with the card."""
    workspace = Workspace([scheduled_path.prepare(small_layer())], max_rows=512, top_k=2)
    weights = small_layer(hidden=1024)
    batch = [tensor.to(scheduled_path.device) for tensor in random_batch(weights, 512)]
    with pytest.raises(LagunaError, match="made for other layers"):
        fused_moe(*batch, scheduled_path.prepare(weights), workspace)
