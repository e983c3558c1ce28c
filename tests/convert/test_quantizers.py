import itertools
from dataclasses import replace

import pytest
import torch

from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.quantizers import trellis
from sglang_laguna.convert.quantizers.allocation import allocate
from sglang_laguna.convert.quantizers.distortion import distortion, unbiased_distortion
from sglang_laguna.convert.quantizers.hessian import (
    Hessians,
    RoutedTokens,
    fisher_hessians,
    gradient_hessian,
    plain_hessians,
    routed_hessians,
)
from sglang_laguna.convert.quantizers.ldlq import feedback, ldlq
from sglang_laguna.convert.quantizers.nvfp4 import compensate_experts, round_expert
from sglang_laguna.convert.quantizers.scales import hidden_scales
from sglang_laguna.convert.quantizers.search import load_search
from sglang_laguna.convert.sources.expert import DenseExpert, Side
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.activation import SWIGLU
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import Trellis
from tests.convert.cases import relative

CPU = torch.device("cpu")


@pytest.fixture
def expert():
    torch.manual_seed(0)
    return DenseExpert(*torch.randn(3, 128, 128) / 128**0.5)


def correlated(rows, channels=128, decay=0.97):
    mixing = torch.randn(channels, channels) * decay ** torch.arange(channels)[:, None]
    return torch.randn(rows, channels) @ mixing / mixing.norm() * channels**0.5


def moments(x, damping):
    return x.mT @ x / x.square().sum(0).mean() + damping * torch.eye(x.shape[1])


def encoded(weight, hessians=None, side=Side.DOWN, bits=3, shared=None):
    """On a GPU if there is one, so that both searches meet the same bars."""
    device = compute_device()
    hessians = (h if h is None else h.to(device) for h in hessians or plain_hessians(weight))
    task = trellis.Task(side, weight.to(device), Hessians(*hessians), 0, shared)
    return trellis.encode_matrices([task], Trellis(bits, MUL1), load_search(device))[0]


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
def test_hessians_hold_activations_far_outside_fp16s_range(scale):
    torch.manual_seed(0)
    expert = DenseExpert(*torch.randn(2, 384, 128) / 11, torch.randn(128, 384))
    x, weights = (scale * torch.randn(300, 128)).bfloat16(), torch.rand(300)
    activation = SWIGLU(*DenseExpert(*(matrix.double() for matrix in expert)).project(x))
    outer, inner = (routed_hessians(expert, SWIGLU, RoutedTokens(x, weights), s)[0] for s in Side)
    assert relative(outer, moments(x.double() * weights[:, None], 128 / 300)) < 1e-5
    assert relative(inner, moments(activation * weights[:, None], 4 * 384 / 300)) < 1e-5


def test_ldlq_leaves_the_loss_that_its_factors_predict():
    torch.manual_seed(0)
    inner = torch.randn(2, 48, 80)
    inputs, outputs = ([moments(correlated(500, n, 0.9), 0.02) for _ in inner] for n in (48, 80))

    def to_integers(tiles):
        return tiles.round(), tiles.round().flatten(1).int()

    sides = ([feedback(hessian) for hessian in side] for side in (inputs, outputs))
    states = ldlq(inner, *sides, to_integers)
    errors = inner - states.unflatten(-1, (16, 16)).transpose(2, 3).reshape(inner.shape)
    for error, *hessians in zip(errors, inputs, outputs, strict=True):
        left, right = (feedback(h).weights.flatten(0, 1) + torch.eye(len(h)) for h in hessians)
        assert (left @ error @ right.mT).abs().max() <= 0.5001 < error.abs().max()
        for unit, hessian in zip((left, right), hessians, strict=True):
            pivots = unit.inverse().mT @ hessian @ unit.inverse()
            on_diagonal = torch.block_diag(*torch.ones(len(unit) // 16, 16, 16))
            assert (pivots * (1 - on_diagonal)).abs().max() < 1e-3


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 9), (9, 1), (8, 24), (24, 16)])
@pytest.mark.parametrize("wave", [2, 7, 16, 1000])
def test_filling_waves_changes_no_tile(rows, columns, wave):
    torch.manual_seed(0)
    inner, sizes = torch.randn(3, 16 * rows, 16 * columns).double(), []
    sides = [[feedback(moments(correlated(500, n), 0.1)) for _ in inner] for n in inner.shape[1:]]
    sides = [[replace(it, weights=it.weights.double()) for it in side] for side in sides]

    def to_integers(tiles):
        sizes.append(len(tiles))
        return tiles.round(), tiles.round().flatten(1).int()

    expected, unfilled = ldlq(inner, *sides, to_integers), sizes.copy()
    sizes.clear()
    assert torch.equal(ldlq(inner, *sides, to_integers, wave), expected)
    assert sum(sizes) == sum(unfilled)
    if wave == 16 and min(rows, columns) > 8:  # but for the corners, which have too few tiles
        assert max(-n % wave for n in sizes[8:-8]) < len(inner) < max(-n % wave for n in unfilled)


@pytest.mark.parametrize(("side", "bits"), [(Side.FRONT, 2), (Side.DOWN, 3), (Side.FRONT, 5)])
def test_uneven_channels_cost_nothing_and_the_reported_error_is_true(expert, side, bits):
    weight = expert.weight(side)
    weight = weight * torch.randn(len(weight), 1).mul(0.5).exp() * torch.randn(128).mul(0.5).exp()
    result = encoded(weight, side=side, bits=bits)
    halves = (matrix.chunk(side.matrices) for matrix in (result.matrix.dequantize(), weight))
    assert result.error == pytest.approx(max(map(relative, *halves)), rel=1e-3)
    assert result.error**2 < unbiased_distortion(result.matrix.encoding)


@pytest.mark.parametrize("bits", [1, 2, 3])
@pytest.mark.parametrize("with_hessian", [False, True])
def test_coded_weights_are_hardly_weaker_than_the_source(expert, bits, with_hessian):
    weight, hessians = expert.weight(Side.FRONT), Hessians(moments(correlated(4096), 0.3))
    coded = encoded(weight, hessians if with_hessian else None, Side.FRONT, bits).matrix
    slope = (coded.dequantize() * weight).sum() / weight.square().sum()
    assert abs(1 - slope) < distortion(coded.encoding) / 2  # the nearest codes alone lose all of it


def test_the_product_form_is_near_the_moments_of_the_true_gradients(expert):
    x, gradients = correlated(16384), correlated(16384)
    pull_back = torch.func.vjp(SWIGLU, *expert.project(x))[1]
    true = moments(torch.cat(pull_back(gradients @ expert.down), 1), 0)
    tokens = RoutedTokens(x, gradients.norm(dim=1))
    found = fisher_hessians(expert, SWIGLU, tokens, Side.FRONT, gradient_hessian(gradients, CPU))
    pair = torch.stack([m.triu(1).flatten() for m in (found.outputs, true)])
    assert torch.corrcoef(pair)[0, 1] > 0.9


def test_each_hessian_lowers_the_loss_on_new_tokens(expert):
    (x, new_x), (g, new_g) = (correlated(4096).chunk(2) for _ in range(2))
    inputs, outputs = moments(x, 0.05), moments(g, 0.05)
    losses = [
        (new_x @ (encoded(expert.down, h).matrix.dequantize() - expert.down).mT @ new_g.mT).norm()
        for h in (None, Hessians(inputs), Hessians(inputs, outputs))
    ]
    assert losses[2] < 0.7 * losses[1] < 0.7**2 * losses[0]


def test_a_few_massive_tokens_are_spared_and_the_rest_lose_little(expert):
    x, gradients = correlated(4096), correlated(4096)
    x[:4] = 30 * torch.randn(128)

    def errors(rows):
        tokens = RoutedTokens(x[rows], gradients[rows].norm(dim=1))
        of_gradients = gradient_hessian(gradients[rows], CPU)
        hessians = fisher_hessians(expert, SWIGLU, tokens, Side.DOWN, of_gradients)
        error = encoded(expert.down, hessians).matrix.dequantize() - expert.down
        found = SWIGLU(*expert.project(x)) @ error.mT @ gradients[:512].mT
        return found[:4].norm(), found[4:].norm()

    (massive, rest), (unseen_massive, best_rest) = errors(slice(None)), errors(slice(4, None))
    assert massive < 0.4 * unseen_massive and rest < 1.25 * best_rest


def test_an_expert_unlike_its_layer_is_not_clipped():
    torch.manual_seed(0)
    weight = torch.randn(512, 128)
    weight[7] *= 40  # as in the experts that make massive activations
    shared = hidden_scales([weight.mT, *torch.randn(255, 128, 512)], torch.Generator())
    assert encoded(weight, bits=4, shared=shared).error < trellis.error_limit(4)


@pytest.mark.parametrize("live", [torch.arange(128) % 4 > 0, torch.zeros(128, dtype=torch.bool)])
def test_dead_channels_stay_zero(expert, live):
    result = encoded(expert.down * live)
    assert torch.equal(result.matrix.dequantize().any(0), live) and result.error < 0.16


def test_a_hessian_that_is_not_finite_is_refused(expert):
    with pytest.raises(LagunaError, match="not finite"):
        encoded(expert.down, Hessians(torch.eye(128) * torch.nan))


def test_nvfp4_rounds_to_the_nearest_code(expert):
    expert = replace(expert, down=expert.down * (torch.arange(128) >= 16))  # a group of zeros
    matrices = round_expert(expert)
    assert matrices["gate"].multiplier == matrices["up"].multiplier
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for weight, matrix in zip(expert, matrices.values(), strict=True):
        steps = matrix.scales.float().repeat_interleave(16, 1) * matrix.multiplier
        nearest = (weight.abs()[..., None] - steps[..., None] * grid).abs().amin(-1)
        torch.testing.assert_close((matrix.dequantize() - weight).abs(), nearest, rtol=0, atol=1e-6)
        assert relative(matrix.dequantize(), weight) < 0.1


def test_compensated_nvfp4_gains_from_its_scales_and_more_from_hessians(expert):
    expert = replace(expert, down=expert.down * (torch.arange(128) >= 16))
    seen, unseen = correlated(8192).chunk(2)
    tokens = RoutedTokens(seen, torch.ones(4096))
    routed = {side: [routed_hessians(expert, SWIGLU, tokens, side)] for side in Side}
    plain = {side: [plain_hessians(expert.weight(side))] for side in Side}
    results = [round_expert(expert), *(compensate_experts([expert], h)[0] for h in (plain, routed))]
    assert results[2]["gate"].multiplier == results[2]["up"].multiplier
    exact, *outputs = (
        SWIGLU(*it.project(unseen)) @ it.down.mT
        for it in (expert, *(DenseExpert.of(result, CPU) for result in results))
    )
    rounded, searched, compensated = (relative(output, exact) for output in outputs)
    assert searched < 0.95 * rounded and compensated < 0.8 * searched


@pytest.mark.parametrize("budget", [10, 13, 14.5, 17, 21, 100])
def test_an_allocation_fills_its_budget_and_is_near_the_best(budget):
    sizes = torch.tensor([2.0, 3, 4, 4.5]).double().repeat(5, 1)
    sizes[:2, 3] = torch.inf
    weights = torch.tensor([[30.0], [1], [8], [0.5], [3]]).double()
    losses = weights * torch.tensor([0.069, 0.0176, 0.0046, 0])
    chosen, items = allocate(sizes, losses, budget), torch.arange(5)
    every = torch.tensor(list(itertools.product(range(4), repeat=5)))
    best = losses[items, every].sum(1)[sizes[items, every].sum(1) <= budget].min()
    assert min(budget, 21.5) - 1 < sizes[items, chosen].sum() <= budget
    assert losses[items, chosen].sum() <= 1.1 * best
