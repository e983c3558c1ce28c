"""Padded batches, and the low-latency rows that they come from."""

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.ops import cuda
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.masked import dequantize_rows, gather_live_rows, scatter_live_rows
from sglang_laguna.ops.moe import fused_moe
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.workspace import Workspace
from tests.ops.cases import assert_close, layer_with

COUNTS, CAPACITY = [3, 0, 11, 6], 40


def small_weights(shared=False, hidden=128):
    return layer_with(
        ((3, 1), "nvfp4", 128), ((0, 2), "K4-mul1", 128), hidden=hidden, shared=shared
    )


def wire(form, hidden):
    """What is sent, with NaN past the counts, and the values that it stands for."""
    rng = torch.Generator().manual_seed(0)
    values = torch.randn(len(COUNTS), CAPACITY, hidden, generator=rng)
    for rows, count in zip(values, COUNTS, strict=True):
        rows[count:] = torch.nan
    if form == "bf16":
        return values.bfloat16(), None, values.bfloat16()
    values = values.to(torch.float8_e4m3fn)
    exponents = torch.randint(124, 130, (len(COUNTS), CAPACITY, 8), generator=rng).byte()
    factors = torch.exp2(exponents[..., : hidden // 128] - 127.0) * (1.3 if form == "fp8" else 1)
    meant = (values.float() * factors.repeat_interleave(128, -1)).bfloat16()
    scales = factors if form == "fp8" else exponents.view(torch.int32)
    return values, scales.mT.contiguous().mT, meant


def check(weights, layer, form, most_rows, expected_rows, options=PLAIN, workspace=None):
    *sent, meant = wire(form, weights.hidden)
    sent = [each if each is None else each.to(layer.device) for each in sent]
    counts = torch.tensor(COUNTS, dtype=torch.int32, device=layer.device)
    live = gather_live_rows(*sent, counts, most_rows, expected_rows, torch.bfloat16)
    live.x[sum(COUNTS) :], live.ids[sum(COUNTS) :], live.weights[sum(COUNTS) :] = torch.nan, 0, 1
    total = fused_moe(live.x, live.weights, live.ids, layer, workspace, options, live.padding)
    out = scatter_live_rows(total, live, torch.bfloat16).cpu()
    for expert, count in enumerate(COUNTS):
        routes = torch.ones(count, 1), torch.full((count, 1), expert)
        expected = reference_moe(meant[expert, :count], *routes, weights, options, torch.float64)
        assert_close(out[expert, :count], expected)


@pytest.mark.parametrize(("shared", "most_rows"), [(False, 30), (True, 120), (False, 120)])
def test_more_rows_than_expected(any_path, shared, most_rows):
    weights = small_weights(shared)
    options = MoeOptions(int8=any_path.int8)
    check(weights, any_path.prepare(weights), "bf16", most_rows, 1, options)


@pytest.mark.parametrize("form", ["bf16", "fp8", "ue8m0"])
def test_each_wire_on_the_kernels(scheduled_path, form):
    weights = small_weights(hidden=640)
    layer = scheduled_path.prepare(weights)
    check(weights, layer, form, 160, 24, workspace=Workspace([layer], 160, 1, padded=True))


@pytest.mark.parametrize("form", ["bf16", "fp8", "ue8m0"])
def test_each_wire_on_the_reference(form):
    weights = small_weights(hidden=640)
    check(weights, prepare_layer(weights, "cpu"), form, 160, 24)


def test_a_padded_batch_in_several_passes(scheduled_path):
    weights = small_weights()
    layer = scheduled_path.prepare(weights)
    check(weights, layer, "bf16", 48, 20, workspace=Workspace([layer], 12, 1, padded=True))


def test_rows_beyond_the_bound_come_out_as_nan(scheduled_path):
    layer = scheduled_path.prepare(small_weights())
    cuda.kernels_for(layer)
    values, counts = wire("bf16", 128)[0].to(layer.device), torch.tensor(COUNTS).to(layer.device)
    live = gather_live_rows(values, None, counts, 16, 16, torch.bfloat16)
    total = fused_moe(live.x, live.weights, live.ids, layer, padding=live.padding)
    out = scatter_live_rows(total, live, torch.bfloat16)
    assert out[3, :2].isfinite().all() and out[3, 2:6].isnan().all()


def test_fp8_without_its_scales_is_refused():
    with pytest.raises(LagunaError, match=r"float8_e4m3fn .* with no scales"):
        dequantize_rows(wire("fp8", 128)[0], None, torch.bfloat16)
