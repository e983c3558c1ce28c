"""Inputs that have broken other NVFP4 and EXL3 layers."""

from dataclasses import replace

import pytest
import torch

from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.ops import cuda
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.workspace import Workspace
from tests.ops.cases import assert_close, layer_with, random_batch, small_layer
from tests.ops.ranges import RANGE_CASES, rows_far_above_and_below_fp16s_range


@pytest.fixture(params=["mcg", "mul1", "shared pair"])
def weights(request):
    """Each kind stages its inputs in another way."""
    tails = {"mcg": ("K3-mcg", 256, 2), "mul1": ("K4-mul1", 256), "shared pair": ("K3-pair", 256)}
    tail = ((1, 2), *tails[request.param])
    return layer_with(((3, 0), "nvfp4", 256), tail, hidden=256, shared="shared" in request.param)


@pytest.mark.parametrize("case", RANGE_CASES)
def test_range(path, weights, case):
    case(path, weights)


def test_range_in_int8(int8_path, weights):
    rows_far_above_and_below_fp16s_range(int8_path, weights)


def test_the_largest_sums_stay_finite(path):
    weights = small_layer(hot_count=4)
    for matrix in (weights.hot[0].gate, weights.hot[0].up, weights.hot[0].down):
        matrix.codes.fill_(0x77)
        matrix.scales.view(torch.uint8).fill_(0x7E)
    x, router, ids = random_batch(weights, 1)
    path.check(weights, (torch.full_like(x, 1.99), router, ids))


def test_ids_outside_the_experts_add_nothing(path, weights):
    x, router, ids = random_batch(weights, 4)
    ids = ids.long()
    ids[0, 0], ids[1], ids[2, 1], ids[3, 0] = -1, -1, weights.num_experts, 2**32 + 1
    assert not path.check(weights, (x, router, ids))[1].any()
    assert not path.check(weights, (x, router, torch.full_like(ids, -1))).any()


def test_gate_and_up_keep_their_own_global_scales(path):
    weights = small_layer(hot_count=4)
    weights.hot[0].gate.multiplier.mul_(10)
    path.check(weights, random_batch(weights, 2))


def test_every_finite_scale_byte_and_code(path):
    """Down gives back one weight at each output, since gate and up pass a single channel."""
    weights = small_layer(num_experts=1, hot_count=1, hidden=256, width=128)
    scale_bytes = torch.arange(256, dtype=torch.uint8)
    scale_bytes[scale_bytes & 0x7F == 0x7F] = 0
    scales = scale_bytes[None, :, None].expand(1, 256, 8).contiguous().view(torch.float8_e4m3fn)
    codes = torch.arange(16, dtype=torch.uint8).view(8, 2)
    codes = (codes[:, 0] | codes[:, 1] << 4).repeat(1, 256, 8)
    down = Nvfp4Matrix(codes, scales, torch.tensor([1 / 17024]))
    eye = torch.eye(128, 256, dtype=torch.uint8) * 2
    ones = torch.ones(1, 128, 16).to(torch.float8_e4m3fn)
    identity = Nvfp4Matrix((eye[:, ::2] | eye[:, 1::2] << 4)[None], ones, torch.ones(1))
    weights = replace(
        weights, hot=(replace(weights.hot[0], gate=identity, up=identity, down=down),)
    )
    x = 64 * torch.eye(16, 256, dtype=torch.bfloat16)
    out = path.run(weights, (x, torch.ones(16, 1), torch.zeros(16, 1, dtype=torch.int32)))
    expected = 64 * 64 * down.dequantize(torch.float64)[0, :, :16].mT
    torch.testing.assert_close(out.cpu().double(), expected, rtol=1e-6, atol=0)


def test_many_rows_on_one_expert(path):
    weights = small_layer(width=128, slices=1)
    x, router, ids = random_batch(weights, 512, top_k=1)
    path.check(weights, (x, router, torch.full_like(ids, weights.tail[0].ids[0])))


def test_every_row_on_the_same_ten_experts(path):
    weights = small_layer(num_experts=12, hot_count=5, width=128, slices=1)
    x, router, ids = random_batch(weights, 18, top_k=10)
    path.check(weights, (x, router, ids[:1].expand_as(ids)))


@pytest.mark.parametrize("routes", [64, 97])
def test_experts_of_every_fullness(path, routes):
    """Experts with no tile, a thin one, a fuller one and several, in both tiers."""
    weights = layer_with(((0, 2, 4), "nvfp4", 128), ((1, 3, 5, 6, 99), "K4-mul1", 128))
    counts = torch.tensor([17, 8, 1, 4, 0, 5, 25, routes - 60])
    ids = torch.arange(8).repeat_interleave(counts)
    ids = ids[torch.randperm(routes, generator=torch.Generator().manual_seed(0)), None]
    x, router, _ = random_batch(weights, routes, top_k=1)
    path.check(weights, (x, router, ids))


def test_more_rows_than_the_workspace_was_sized_for(scheduled_path, weights):
    workspace = Workspace([scheduled_path.prepare(weights)], max_rows=8, top_k=2)
    scheduled_path.check(weights, random_batch(weights, 21), workspace=workspace)


def test_an_infinite_expert_at_weight_zero_does_no_harm(path, weights):
    weights.hot[0].down.multiplier[0] = weights.tail[0].down.svh[0] = torch.inf
    x, _, _ = random_batch(weights, 2)
    (bad_hot, hot), (bad_tail, tail) = weights.hot[0].ids, weights.tail[0].ids
    ids = torch.tensor([[bad_hot, tail, bad_hot, bad_hot], [hot, bad_tail, bad_tail, tail]])
    router = torch.tensor([[0, 1.0, 0, 0], [0.5, 0, 0, 0.5]])
    assert path.check(weights, (x, router, ids)).isfinite().all()


def test_an_expert_named_twice_counts_twice(path):
    weights = small_layer()
    x, router, ids = random_batch(weights, 6, top_k=3)
    path.check(weights, (x, router, ids[:, :1].expand_as(ids)))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_poisoned_row_spoils_only_itself(any_path, weights, poison):
    x, router, ids = random_batch(weights, 4, top_k=4)
    expected = reference_moe(x, router, ids, weights, MoeOptions(int8=any_path.int8), torch.float64)
    x[1], router[2] = poison, poison
    out = any_path.run(weights, (x, router, ids)).cpu()
    assert_close(out[[0, 3]], expected[[0, 3]])
    assert not out[1:3].isfinite().any()


@pytest.mark.parametrize("name", ["K4-mul1", "K3-pair"])
def test_a_nan_in_one_channel_is_not_lost_in_integers(any_path, name):
    weights = layer_with(((0, 1), name, 128), hidden=256)
    x, router, ids = random_batch(weights, 2)
    x[1, 200] = torch.nan
    assert any_path.run(weights, (x, router, ids)).isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize("rows", [1, 70])
def test_no_kernel_writes_outside_its_buffers(any_path, weights, rows):
    """Guard bytes follow each of the workspace's buffers, and surround the output. All are NaN."""
    layer, guard = any_path.prepare(weights), 1024
    kernels = replace(cuda.kernels_for(layer), guard_bytes=guard)
    batch = random_batch(weights, rows)
    schedule = kernels.schedule(layer, rows, 2, PLAIN)
    size = kernels.workspace_bytes(layer, schedule, rows, 2)
    scratch = torch.full((size,), 0xFF, dtype=torch.uint8, device=layer.device)
    out = torch.full((rows + 2, layer.hidden), torch.nan, device=layer.device)
    on_device = [tensor.to(layer.device) for tensor in batch]
    kernels.run(*on_device, out[1:-1], layer, PLAIN, schedule, scratch)

    options = MoeOptions(int8=any_path.int8)
    assert_close(out[1:-1], reference_moe(*batch, weights, options, torch.float64))
    assert out[[0, -1]].isnan().all()
    fields = layer.kernel_fields, kernels.fields(schedule)
    guards = kernels.module.workspace_layout(*fields, rows, 2)["guards"]
    assert guards and all((scratch[at : at + guard] == 0xFF).all() for at in guards)
