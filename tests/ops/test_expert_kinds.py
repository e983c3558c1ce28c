"""Experts with biases, without a gate, with other activations, and of any hidden size."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.activation import Activation
from sglang_laguna.formats.encodings import ENCODINGS
from sglang_laguna.formats.experts import Biases, layer_of, padded
from sglang_laguna.formats.synthetic import random_group, with_shared_vectors
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.workspace import Workspace
from tests.ops.cases import random_batch

# Expert 3 has channels in two groups, and the first group has two slices.
MIXED = ((0, 3), "K3-mcg", 256, 2), ((1,), "mxfp4", 256), ((3, 2), "K4-mul1", 128)
SIMPLE = ((0, 2), "K4-mul1", 256), ((1,), "nvfp4", 256)
GPT_OSS = Activation(limit=1.5, sharpness=1.702, offset=1)
# Each with its formula, as its models' authors write it.
ACTIVATIONS = {
    "gelu": (Activation("gelu"), lambda g, u: g * (1 + torch.erf(g / 2**0.5)) / 2 * u),
    "gelu_tanh": (
        Activation("gelu_tanh"),
        lambda g, u: g * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2 * u,
    ),
    "limited_result": (
        Activation(limit=0.5, limits_result=True),
        lambda g, u: functional.silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5),
    ),
    "gpt_oss": (
        GPT_OSS,
        lambda g, u: (
            g.clamp(max=1.5) * torch.sigmoid(1.702 * g.clamp(max=1.5)) * (u.clamp(-1.5, 1.5) + 1)
        ),
    ),
    "relu2": (Activation("relu2"), lambda u: u.clamp(min=0) ** 2),
}


def layer_of_kind(groups=SIMPLE, hidden=128, gated=True, biased=False, shared=False):
    rng, stored = torch.Generator().manual_seed(0), padded(hidden)

    def draw(ids, name, width, slices=1):
        group = random_group(ids, [ENCODINGS[name]] * (2 + gated), stored, width, rng, slices)
        shapes = (len(ids), 1 + gated, width), (len(ids), stored)
        biases = Biases(*(torch.randn(shape, generator=rng) for shape in shapes))
        return replace(group, biases=biases if biased else None)

    drawn = [draw(*group) for group in groups]
    layer = layer_of(1 + max(max(group.ids) for group in drawn), hidden, drawn)
    return with_shared_vectors(layer) if shared else layer


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_reference_computes_each_formula(name):
    (activation, formula), hidden = ACTIVATIONS[name], 200
    weights = layer_of_kind(hidden=hidden, gated=name != "relu2", biased=True)
    x, router, ids = random_batch(weights, 4, dtype=torch.float64)
    expected = torch.zeros_like(x)
    for group in weights.groups:
        for slot, expert in enumerate(group.ids):
            *front, down = group.dequantize(slot, torch.float64)
            projected = [
                x @ matrix[:, :hidden].T + bias
                for matrix, bias in zip(front, group.biases.front[slot], strict=True)
            ]
            out = formula(*projected) @ down.T + group.biases.down[slot]
            expected += out[:, :hidden] * (router * (ids == expert)).sum(1, keepdim=True)
    out = reference_moe(x, router, ids, weights, MoeOptions(activation), torch.float64)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "limited_result"])
def test_gated_activations(any_path, name):
    weights = layer_of_kind()
    any_path.check(weights, random_batch(weights, 5), MoeOptions(ACTIVATIONS[name][0]))


def test_the_two_gelus_are_told_apart(scheduled_path):
    weights = layer_of_kind((((0,), "nvfp4", 128),), biased=True)
    weights.hot[0].biases.front[:, 0] = -3  # where they differ by a tenth
    weights.hot[0].biases.down.zero_()
    x, *routes = random_batch(weights, 3, top_k=1)
    for function in ("gelu", "gelu_tanh"):
        scheduled_path.check(weights, (x / 64, *routes), MoeOptions(Activation(function)))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("groups", [SIMPLE, MIXED], ids=["simple", "mixed"])
def test_experts_without_a_gate(any_path, groups, shared):
    weights = layer_of_kind(groups, gated=False, shared=shared)
    any_path.check(weights, random_batch(weights, 7), MoeOptions(Activation("relu2")))


def test_a_missing_gate_takes_no_memory(scheduled_path):
    weights = layer_of_kind(hidden=1024, gated=False)
    assert scheduled_path.prepare(weights).nbytes < 1.05 * weights.nbytes


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_biases(any_path, gated, shared):
    weights = layer_of_kind(MIXED, hidden=384, gated=gated, biased=True, shared=shared)
    x, router, ids = random_batch(weights, 6, top_k=3)
    ids[1, 1], ids[2], router[3, 0] = -1, -1, 0
    options = MoeOptions(GPT_OSS if gated else Activation("relu2"), routed_scale=2.5)
    any_path.check(weights, (x, router, ids), options)


@pytest.mark.parametrize(
    "options",
    [MoeOptions(), MoeOptions(weight_on_input=True), MoeOptions(no_combine=True)],
    ids=["plain", "weight_on_input", "no_combine"],
)
@pytest.mark.parametrize("rows", [1, 40])
def test_the_schedule_serves_biases_and_a_padded_hidden_size(scheduled_path, rows, options):
    weights = layer_of_kind(hidden=192, biased=True)
    workspace = Workspace([scheduled_path.prepare(weights)], max_rows=32, top_k=2)
    out = scheduled_path.check(weights, random_batch(weights, rows), options, workspace)
    assert out.is_contiguous()


def test_biases_of_more_routes_than_a_warp_has_lanes(scheduled_path):
    weights = layer_of_kind(((range(40), "K3-mcg", 128),), biased=True)
    scheduled_path.check(weights, random_batch(weights, 2, top_k=37))


def test_biases_in_several_windows(any_path):
    weights = layer_of_kind((((0, 1), "K4-mul1", 128),), hidden=704, biased=True)
    any_path.check(weights, random_batch(weights, 100))


def test_a_padded_hidden_size(any_path):
    weights = layer_of_kind(hidden=192)
    any_path.check(weights, random_batch(weights, 5))


@pytest.mark.parametrize("change", [{"gate": None}, {"biases": None}], ids=["gate", "biases"])
def test_a_layer_of_two_kinds_is_refused(change):
    weights = layer_of_kind(biased=True)
    with pytest.raises(LagunaError, match="have a gate, or none"):
        prepare_layer(replace(weights, hot=(replace(weights.hot[0], **change),)), "cpu")
