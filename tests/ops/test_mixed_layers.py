"""Layers that mix encodings, widths and slices, with vectors of their own or shared ones."""

from dataclasses import replace

import pytest
import torch

from sglang_laguna.formats.experts import Experts
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.ops import cuda
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.reference import reference_moe
from tests.ops.cases import layer_with, random_batch

LAYERS = {
    "mul1": [((0, 2), "K4-mul1", 256), ((1,), "K2.5-mul1", 256)],
    "pairs": [
        ((0, 2), "K3-pair", 256),
        ((1,), "K4-mul1 K4-mul1 K3-pair", 256),
        ((3,), "nvfp4", 256),
    ],
    "by expert": [
        ((3,), "nvfp4", 128),
        ((0,), "mxfp4", 128),
        ((1, 4), "K3-mcg", 128),
        ((2,), "K4-mul1", 128),
    ],
    "by matrix": [
        ((0, 2), "K4-mul1 K3-mcg K2.5-mul1", 256, 2),
        ((1,), "K3-pair K4-mul1 K3-mcg", 256),
    ],
    # As uneven TP leaves a rank: other widths, and one expert's slices in several groups.
    "ragged": [
        ((0, 1), "K4-mul1", 128),
        ((1, 2), "K2.5-mul1 K2.5-mul1 K3-pair", 384),
        ((0,), "K3-mcg", 256, 2),
        ((3,), "nvfp4", 384),
        ((4, 3), "mxfp4", 128),
    ],
}
streaming = pytest.mark.parametrize(
    "path", ["emulated-stream", pytest.param("gpu-stream", marks=pytest.mark.gpu)], indirect=True
)


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_mixed_layer_matches_float64(any_path, kind, shared):
    weights = layer_with(*LAYERS[kind], hidden=384, shared=shared)
    assert any_path.prepare(weights).tail.shared_inputs == shared
    x, router, ids = random_batch(weights, 11, top_k=2)
    ids[3, 1] = -1
    any_path.check(weights, (x, router, ids))


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_mul1_in_chunks_and_windows(any_path, shared):
    weights = layer_with(((0, 2), "K4-mul1", 128), ((1,), "nvfp4", 128), hidden=384, shared=shared)
    any_path.check(weights, random_batch(weights, 230, dtype=torch.float16))


@streaming
@pytest.mark.parametrize("hidden", [128, 256, 640], ids=["one wave", "two", "three"])
@pytest.mark.parametrize("most", ["K3-pair", "K3-mul1"])
def test_streaming_in_bulk_copies_and_in_waves_leaves_no_step_out(path, most, hidden):
    """Bulk copies need a library of linear codebooks alone, and waves far more steps than SMs."""
    groups = (range(9), most, 512), ((9,), "K4-mul1", 512)
    weights = layer_with(*groups, hidden=hidden, shared=True)
    cuda._expected.clear()
    kernels = cuda.kernels_for(path.prepare(weights))
    cuda._loaded[path.device] = [replace(kernels, card=replace(kernels.card, multiprocessors=1))]
    path.check(weights, random_batch(weights, 17))


@streaming
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize("routes", [119, 120, 121])
def test_streaming_mcg_at_the_most_routes_that_need_no_plan_kernel(path, routes, shared):
    """Each expert fills several tiles, and expert 3 is in neither tier."""
    weights = layer_with(((0, 4), "K3-mcg", 128), ((1, 2), "nvfp4", 128), shared=shared)
    x, router, ids = random_batch(weights, routes, top_k=1)
    ids[5], router[9] = -1, 0
    path.check(weights, (x, router, ids))


def test_vectors_shared_by_slice_and_matrix_are_found(any_path):
    """As in shared-H packs, where gate's differs from up's and each slice has its own."""
    weights = layer_with(((0, 1, 2), "K4-mul1", 256, 2), ((3,), "nvfp4", 256))
    (group,) = weights.tail
    for vector in (group.gate.suh, group.up.suh, group.down.svh):
        vector[1:] = vector[0]
    tail = any_path.prepare(weights).tail
    assert tail.shared_inputs and tail.shared_outputs
    assert (len(tail.gate_up_in), len(tail.down_out), tail.paired) == (4, 2, False)
    any_path.check(weights, random_batch(weights, 7, top_k=3))


def test_slices_with_equal_vectors_are_joined(path):
    weights = layer_with(((0, 1, 2), "K3-mcg", 512, 2), hidden=256)
    (group,) = weights.tail
    for vector in (group.gate.suh, group.up.suh, group.down.svh):
        vector[:, 1] = vector[:, 0]
    tail = path.prepare(weights).tail
    assert tail.spans.tolist() == [[[0, 4]]] * 3 and not tail.shared_inputs
    path.check(weights, random_batch(weights, 3))


@pytest.mark.parametrize(("matrix", "vector"), [("gate", "suh"), ("up", "suh"), ("down", "svh")])
def test_one_value_apart_is_not_shared(scheduled_path, matrix, vector):
    weights = layer_with(((0, 1, 2), "K4-mul1", 256, 2), shared=True)
    getattr(getattr(weights.tail[0], matrix), vector)[2, 1, 77] *= -3
    for rows in (4, 40):
        scheduled_path.check(weights, random_batch(weights, rows))


def test_every_mxfp4_code_at_scales_far_apart(path):
    """Down gives back one weight at each output, since gate and up pass a single channel."""
    weights = layer_with(((0,), "mxfp4", 128))
    codes = torch.arange(16, dtype=torch.uint8).view(8, 2)
    codes = (codes[:, 0] | codes[:, 1] << 4).repeat(1, 128, 8)
    scales = (100 + torch.arange(128 * 4) % 19).byte().view(1, 128, 4)
    # Blocks of zeros are written with any scale at all.
    codes[0, :2], scales[0, 0], scales[0, 1] = 0, 254, 0
    down = Mxfp4Matrix(codes, scales)
    eye = torch.eye(128, dtype=torch.uint8) * 2
    identity = Mxfp4Matrix((eye[:, ::2] | eye[:, 1::2] << 4)[None], torch.full_like(scales, 127))
    weights = replace(weights, hot=(Experts((0,), identity, identity, down),))
    x = 64 * torch.eye(128, dtype=torch.bfloat16)[::7]
    out = path.run(weights, (x, torch.ones(19, 1), torch.zeros(19, 1, dtype=torch.int32)))
    expected = 64 * 64 * down.dequantize(torch.float64)[0, :, ::7].mT
    torch.testing.assert_close(out.cpu().double(), expected, rtol=1e-6, atol=0)


def test_int8_rounds_ordinary_rows_and_spares_massive_ones(int8_path):
    weights = layer_with(((0, 1, 2), "K4-mul1", 256), hidden=256, shared=True)
    x, router, ids = random_batch(weights, 9)
    x[[2, 7], 5] = 300
    out = int8_path.check(weights, (x, router, ids))
    exact = reference_moe(x, router, ids, weights, dtype=torch.float64)
    errors = (out - exact).norm(dim=1) / exact.norm(dim=1)
    assert (errors < 4e-3).nonzero().flatten().tolist() == [2, 7] and errors.max() < 0.04


def test_the_setting_turns_int8_on_for_large_batches_alone(scheduled_path, monkeypatch):
    weights = layer_with(((0, 1), "K4-mul1", 128))
    monkeypatch.setenv("LAGUNA_HYBRID_ACTIVATIONS", "int8")
    scheduled_path.check(weights, random_batch(weights, 20))
    scheduled_path.check(weights, random_batch(weights, 70), MoeOptions(deterministic=True))
    replace(scheduled_path, int8=True).check(weights, random_batch(weights, 70))
