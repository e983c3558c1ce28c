"""Packed linears against float64, on each kernel."""

from dataclasses import replace

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.linear import join_inputs, join_outputs, plain_linear, trellis_linear
from sglang_laguna.ops import packed_parts
from sglang_laguna.ops.linear import packed_linear, prepare_linear
from tests.ops.cases import assert_close
from tests.ops.linears import random_linear, random_rows


def plain(inputs, outputs):
    rng = torch.Generator().manual_seed(7)
    return plain_linear((torch.randn(outputs, inputs, generator=rng) / inputs**0.5).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_a_fused_module_whose_parts_differ_in_rate_and_codebook(method, dtype):
    parts = [(384, "K4-mul1"), (128, "K3-mcg"), (128, "K2.5-mul1"), (256, "K3-pair")]
    weights = join_outputs([random_linear(512, n, name, seed=n, bias=n > 128) for n, name in parts])
    method.check(weights, random_rows(3, weights, dtype))


def test_full_tiles_and_several_passes(method):
    weights = random_linear(256, 128)
    method.check(weights, random_rows(2 * method.rows + 9, weights))


@pytest.mark.parametrize("splits", [5, 13])
def test_as_many_splits_as_are_loaded_at_once_and_more(method, splits):
    weights = random_linear(128 * splits, 128)
    method.check(weights, random_rows(3, weights))


def test_a_depth_that_does_not_divide_and_outlasts_the_ring(method):
    for name in ("K3-mcg", "K2.5-mul1"):
        weights = random_linear(128 * 37, 128, name)
        method.check(weights, random_rows(2 if "mcg" in name else 4, weights))


def test_rows_too_long_for_the_staging_warps_to_hold(scheduled_method):
    weights = random_linear(128 * 150, 128)
    scheduled_method.check(weights, random_rows(2, weights), deterministic=True)


def test_padding_and_16_bit_parts_lie_between_the_trellises(method):
    linears = [random_linear(200, 70, bias=True), plain(200, 9), random_linear(200, 130, seed=1)]
    weights = join_outputs(linears).cut(outputs=range(215))
    out = method.check(weights, random_rows(5, weights))
    assert not out[:, 209:].any()


@pytest.mark.parametrize("edge", [64, 131])
def test_ranks_may_cut_inside_a_run_of_128(method, edge):
    whole = random_linear(256, 256)
    x, halves = random_rows(2, whole), (range(edge), range(edge, 256))
    expected = x.double() @ whole.dequantize(torch.float64).T
    by_output = [method.check(whole.cut(outputs=half), x) for half in halves]
    assert_close(torch.cat(by_output, 1), expected)
    by_input = [method.check(whole.cut(inputs=h), x[:, h.start : h.stop]) for h in halves]
    assert_close(by_input[0].double() + by_input[1], expected)


def test_heads_that_were_padded_and_scaled(method):
    kept = torch.arange(384).view(2, 192)[:, :128].flatten()
    weights = trellis_linear(random_linear(128, 384).parts[0].matrix, kept, 128, factor=1 / 3)
    method.check(weights, random_rows(2, weights))


@pytest.mark.parametrize("name", ["K4-mul1", "K3-mcg", "K3-pair"])
def test_rows_far_above_and_below_fp16s_range(method, name):
    weights = random_linear(384, 128, name)
    x = random_rows(6, weights) * torch.tensor([1e20, 6e4, 1, 1e-7, 1e-20, 0]).bfloat16()[:, None]
    method.check(weights, x)


def test_fp16_rows_at_the_ends_of_their_range(method):
    weights = random_linear(256, 128)
    x = random_rows(2, weights).sign().half() * torch.tensor([[65504], [2**-13]]).half()
    weights.parts[0].matrix.svh.mul_(1 / 8)
    method.check(weights, x)


def test_a_massive_channel_and_rows_that_rotate_into_a_constant(method):
    weights = random_linear(256, 128)
    suh, x = weights.parts[0].matrix.suh, random_rows(2, weights)
    x[0, 5], suh[5] = 3e4, 0
    x[1, ::128] = 500 * suh[::128].sign()
    method.check(weights, x)


@pytest.mark.parametrize("factor", [2.0**-10, 2.0**12])
def test_channel_scales_at_the_ends_of_fp16(method, factor):
    weights = random_linear(256, 128)
    weights.parts[0].matrix.suh.mul_(factor)
    weights.parts[0].matrix.svh.div_(factor)
    method.check(weights, random_rows(2, weights))


def test_a_row_that_is_not_finite_spoils_no_other(method):
    weights = random_linear(256, 128)
    x, linear = random_rows(4, weights).to(method.device), method.prepare(weights)
    clean = packed_linear(x, linear)
    x[1, 3], x[2, 200] = torch.nan, torch.inf
    out = packed_linear(x, linear)
    assert torch.equal(out[::3], clean[::3]) and not out[1:3].isfinite().any()


def test_wide_layers_are_expanded_a_band_at_a_time(method, monkeypatch):
    monkeypatch.setattr(packed_parts, "SCRATCH_BYTES", 2 * 128 * 256)
    weights = random_linear(128, 640, bias=True).cut(outputs=range(50, 600))
    assert [len(band.targets) for band in method.prepare(weights).weights.pieces[0].bands] == [
        256,
        256,
        38,
    ]
    method.check(weights, random_rows(2, weights))


def test_slices_of_the_inputs_add(scheduled_method):
    slices = [random_linear(128, 128, bias=True), random_linear(256, 128, seed=1), plain(8, 128)]
    weights = join_inputs(slices)
    scheduled_method.check(weights, random_rows(3, weights))


def test_more_parts_than_one_launch_takes(scheduled_method):
    weights = join_outputs([random_linear(128, 128, seed=seed) for seed in range(9)])
    scheduled_method.check(weights, random_rows(1, weights))


@pytest.mark.parametrize("rows", [1, 9, 17, 60, 600])
def test_each_batch_size_and_a_float32_result(scheduled_method, rows):
    weights = random_linear(256, 128, bias=True)
    scheduled_method.check(weights, random_rows(rows, weights))
    scheduled_method.check(weights, random_rows(min(rows, 70), weights), dtype=torch.float32)


def test_any_shape_and_stride_of_x(scheduled_method):
    weights = random_linear(128, 128)
    wide = torch.randn(6, 259).bfloat16()
    for x in (wide[:, 1:129], wide[:, :256:2], wide[0, :128], wide[:, :128].view(2, 3, 128)):
        scheduled_method.check(weights, x)
    assert scheduled_method.check(weights, wide[:0, :128]).shape == (0, 128)


def test_in_deterministic_mode_a_rows_bits_do_not_depend_on_its_batch(scheduled_method):
    weights = random_linear(640, 128)
    x = random_rows(70, weights)
    whole = scheduled_method.check(weights, x, deterministic=True)
    for rows in (slice(0, 1), slice(30, 70)):
        assert torch.equal(
            scheduled_method.check(weights, x[rows], deterministic=True), whole[rows]
        )


def test_the_cpu_keeps_only_its_cut_and_runs_the_reference():
    whole = random_linear(512, 512, bias=True)
    linear = prepare_linear(whole.cut(range(128, 200), range(256)), "cpu")
    x = torch.randn(3, 256)
    expected = x @ whole.dequantize()[128:200, :256].T + whole.bias[128:200]
    torch.testing.assert_close(packed_linear(x, linear), expected)
    assert linear.weights.parts[0].matrix.trellis.untyped_storage().nbytes() == 128 * 256 // 2


@pytest.mark.parametrize(
    ("x", "options", "cause"),
    [
        (torch.ones(2, 127), {}, r"\[\.\.\., 128\], not torch.float32 \[2, 127\]"),
        (torch.ones(2, 128, dtype=torch.int32), {}, "must be floats"),
        (torch.ones(2, 128, device="meta"), {}, "x is on meta"),
        (torch.ones(2, 128), {"dtype": torch.float16}, "or torch.float32"),
    ],
)
def test_a_bad_call_is_refused(x, options, cause):
    with pytest.raises(LagunaError, match=cause):
        packed_linear(x, prepare_linear(random_linear(128, 128), "cpu"), **options)


def test_weights_that_the_kernels_would_overrun_are_refused():
    good = random_linear(128, 256)
    (part,) = good.parts
    short = replace(part, matrix=replace(part.matrix, svh=part.matrix.svh[:128]))
    for bad, cause in (
        (replace(good, outputs=255), "lies outside"),
        (replace(good, parts=(replace(part, first_input=4),)), "lies outside"),
        (replace(good, parts=(short,)), "linear's trellis must be"),
        (replace(good, bias=torch.ones(3)), "bias must be"),
    ):
        with pytest.raises(LagunaError, match=cause):
            prepare_linear(bad, "cpu")
