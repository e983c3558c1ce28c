import sys
from importlib.util import find_spec

import pytest
import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert.quantizers import trellis
from sglang_laguna.convert.quantizers.hessian import plain_hessians, routed_hessians
from sglang_laguna.convert.quantizers.nvfp4 import quantize_expert
from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.experts import Experts
from tests.convert.cases import convert

CPU = torch.device("cpu")
needs_exllamav3 = pytest.mark.skipif(not find_spec("exllamav3"), reason="needs the convert extra")


def random_expert(hidden, width, device=CPU):
    torch.manual_seed(0)
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return DenseExpert(*((torch.randn(shape) / shape[1] ** 0.5).to(device) for shape in shapes))


def output(expert, x):
    return expert.activation(x) @ expert.down.mT


def decoded(result, device=CPU):
    stacks = (matrix[None].to(device) for matrix in (result.gate, result.up, result.down))
    return DenseExpert(*Experts((0,), *stacks).dequantize(0))


def relative(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def moments(x, damping):
    return x.mT @ x / x.square().sum(0).mean() + damping * torch.eye(x.shape[1])


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
def test_hessians_hold_activations_far_outside_fp16s_range(scale):
    expert = random_expert(128, 256)
    x, weights = (scale * torch.randn(300, 128)).bfloat16(), torch.rand(300)
    activation = DenseExpert(*(matrix.double() for matrix in expert)).activation(x.double())
    outer, inner = routed_hessians(expert, x, weights)
    assert relative(outer, moments(x.double() * weights[:, None], 128 / 300)) < 1e-5
    assert relative(inner, moments(activation * weights[:, None], 4 * 256 / 300)) < 1e-5


@pytest.mark.parametrize(("bits", "slices"), [(2, 1), (3, 2), (4, 2)])
def test_slices_join_into_the_expert_and_the_reported_error_is_true(encoder, bits, slices):
    expert = random_expert(128, 128 * slices)
    task = trellis.Task(expert, plain_hessians(expert), seed=0)
    (result,) = trellis.load_encoder().encode([task], bits, slices)
    assert result.down.trellis.shape == (slices, 8, 8, 16 * bits)
    errors = [relative(*pair) for pair in zip(decoded(result), expert, strict=True)]
    assert result.error == pytest.approx(max(errors), rel=1e-3)
    assert 2**-bits < result.error < 0.4


def test_dead_channels_stay_zero(encoder):
    expert, live = random_expert(128, 128), torch.arange(128) % 4 > 0
    expert = expert._replace(down=expert.down * live)
    task = trellis.Task(expert, plain_hessians(expert), seed=0)
    (result,) = trellis.load_encoder().encode([task], bits=3, slices=1)
    assert torch.equal(decoded(result).down.any(0), live)


def test_each_expert_gets_the_hessian_of_its_own_tokens(encoder, sources, text, out):
    convert(sources(), out, text, hot_layers="1", keep_work=True)
    files = Work(out / "work").layer(2)
    inputs, tail = files.inputs(), files.split().tail
    for expert, hessian in zip(tail, encoder.hessians[: len(tail)], strict=True):
        x = inputs.x.float() * (inputs.weights * (inputs.ids == expert)).sum(1, keepdim=True)
        assert relative(hessian, moments(x, 128 / (inputs.ids == expert).sum())) < 1e-5


def test_accepted_experts_are_encoded_without_hessians_and_say_so(encoder, sources, text, out):
    with pytest.raises(LagunaError, match="coverage gate failed"):
        convert(sources(), out, text, min_routed_tokens=10**6)
    assert encoder.experts == 0
    convert(sources(), out, text, min_routed_tokens=10**6, accept_uncalibrated=True)
    assert all(torch.equal(hessian, torch.eye(len(hessian))) for hessian in encoder.hessians)
    hybrid = open_checkpoint(out)
    assert hybrid.check_scales(1) == 3
    accepted = hybrid.layout.tier_map.coverage_gate["accepted_uncalibrated"]
    assert accepted["1"] == list(hybrid.plan(1).tail)


@pytest.mark.parametrize(
    "spoil",
    [lambda t: {"trellis": t["trellis"].roll(1, 0)}, lambda t: {"svh": t["svh"] * torch.nan}],
    ids=["tiles out of place", "NaN scales"],
)
def test_an_expert_that_decodes_wrongly_is_not_written(encoder, sources, text, out, spoil):
    good = encoder.quantize

    def first_is_bad(*arguments):
        (error, tensors), *rest = good(*arguments)
        return [(error, tensors | spoil(tensors)), *rest]

    encoder.quantize = first_is_bad
    with pytest.raises(LagunaError, match=r"in layer 1, .* were not written"):
        convert(sources(), out, text)
    assert len(list(out.glob("tail/tr3/layer-01/*"))) == 2


def test_large_errors_can_be_accepted_without_losing_work(encoder, sources, text, out, capsys):
    good, factor = encoder.quantize, torch.nan

    def first_is_bad(*arguments):
        (error, tensors), *rest = good(*arguments)
        return [(error, tensors | {"svh": tensors["svh"] * factor}), *rest]

    encoder.quantize = first_is_bad
    with pytest.raises(LagunaError, match=r"were not written: \d \(nan\)"):
        convert(sources(), out, text, accept_errors=True)
    factor = 2
    with pytest.raises(LagunaError, match="add --accept-errors"):
        convert(sources(), out, text)
    assert convert(sources(), out, text, accept_errors=True)
    assert encoder.experts == 6 + 2
    assert capsys.readouterr().out.count("keeps experts over the limit") == 2


def test_exllamav3s_build_finds_ninja_and_its_failure_is_one_line(tmp_path, monkeypatch):
    (tmp_path / "exllamav3.py").write_text(
        "from torch.utils.cpp_extension import verify_ninja_availability\n"
        "verify_ninja_availability()\n"
        "raise RuntimeError('no compiler\\nits log')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "exllamav3"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(trellis, "require_encoder", lambda: None)
    with pytest.raises(LagunaError, match=r"exllamav3 did not load .*: no compiler$"):
        trellis.load_encoder()


def test_nvfp4_rounds_to_the_nearest_code(sources):
    expert = Source(sources("granite")).dense_experts(0, CPU)[0]
    expert = expert._replace(down=expert.down * (torch.arange(128) >= 16))  # a group of zeros
    matrices = quantize_expert(expert)
    assert matrices["gate"].multiplier == matrices["up"].multiplier
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for weight, matrix in zip(expert, matrices.values(), strict=True):
        steps = matrix.scales.float().repeat_interleave(16, 1) * matrix.multiplier
        nearest = (weight.abs()[..., None] - steps[..., None] * grid).abs().amin(-1)
        torch.testing.assert_close((matrix.dequantize() - weight).abs(), nearest, rtol=0, atol=1e-6)
        assert relative(matrix.dequantize(), weight) < 0.1


@pytest.mark.gpu
@needs_exllamav3
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_exllamav3_nears_the_ideal_error_and_gains_from_hessians(bits):
    encoder = trellis.load_encoder()
    expert = random_expert(256, 256, encoder.device)
    mixing = torch.randn(256, 256) * 0.97 ** torch.arange(256.0)[:, None] / 4
    seen, held_out = (torch.randn(2, 4096, 256) @ mixing).to(encoder.device)
    silent = expert._replace(down=torch.zeros_like(expert.down))
    tasks = [
        trellis.Task(expert, plain_hessians(expert), 0),
        trellis.Task(expert, routed_hessians(expert, seen, torch.ones(4096)), 0),
        trellis.Task(silent, plain_hessians(silent), 0),
    ]
    plain, calibrated, zero = encoder.encode(tasks, bits, slices=2)
    assert calibrated.error < plain.error < 1.15 * 2**-bits
    wanted = output(expert, held_out)
    errors = [
        relative(output(decoded(r, encoder.device), held_out), wanted) for r in (plain, calibrated)
    ]
    assert errors[1] < 0.8 * errors[0]
    assert zero.error <= trellis.error_limit(bits)
