import threading
from dataclasses import replace

import pytest
import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert import devices
from sglang_laguna.convert.quantizers import trellis
from sglang_laguna.convert.sources.expert import Side
from sglang_laguna.convert.stages import encode
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.errors import LagunaError
from tests.convert.cases import contents, convert, relative


def test_each_expert_gets_the_hessian_of_its_own_tokens(encoder, sources, text, out):
    convert(sources(), out, text, hot_layers="1", keep_work=True)
    inputs = Work(out / "work").layer(2).inputs()
    fronts = [task for task in encoder.tasks if task.side == Side.FRONT]
    assert len(fronts) == 3
    for task in fronts:
        routed = inputs.ids == task.seed // 2 % 65536
        x = inputs.x.float() * (inputs.weights * routed).sum(1, keepdim=True)
        expected = x.mT @ x / x.square().sum(0).mean() + 128 / routed.sum() * torch.eye(128)
        assert relative(task.hessians.inputs, expected) < 1e-5


@pytest.mark.parametrize("options", [{}, {"bpw": 3.0}], ids=["tier", "bpw"])
def test_accepted_experts_are_encoded_without_hessians(encoder, sources, text, out, options):
    source, options = sources("qwen"), options | {"min_routed_tokens": 10**6}
    with pytest.raises(LagunaError, match="coverage gate failed"):
        convert(source, out, text, **options)
    assert not encoder.tasks
    convert(source, out, text, accept_uncalibrated=True, **options)
    assert encoder.tasks
    assert all(torch.equal(task.hessians.inputs, torch.eye(128)) for task in encoder.tasks)
    if "bpw" not in options:
        hybrid = open_checkpoint(out)
        accepted = hybrid.layout.tier_map.coverage_gate["accepted_uncalibrated"]
        assert accepted["1"] == hybrid.tiers(1)[1]


@pytest.fixture
def spoil(encoder, monkeypatch):
    """Change what expert 0 of each layer is coded as, before it is checked."""

    def spoil(change):
        def with_a_fault(tasks, encoding, search):
            results = encoder(tasks, encoding, search)
            for number, task in enumerate(tasks):
                if task.seed // 2 % 65536 == 0:
                    matrix = change(results[number].matrix)
                    results[number] = trellis.checked(matrix, task)
            return results

        monkeypatch.setattr(encode, "encode_matrices", with_a_fault)

    return spoil


@pytest.mark.parametrize(
    "change",
    [
        lambda m: replace(m, trellis=m.trellis.roll(1, 0)),
        lambda m: replace(m, svh=m.svh * torch.nan),
    ],
    ids=["tiles out of place", "NaN scales"],
)
def test_an_expert_that_decodes_wrongly_is_not_written(spoil, sources, text, out, change):
    spoil(change)
    with pytest.raises(LagunaError, match=r"not written: \S*1\.mlp\.experts\.0\..*--hot-layers 1"):
        convert(sources(), out, text, expert_gib=3.05e-4)
    assert len(list(out.glob("tail/custom/layer-01/*"))) == 3


def test_large_errors_can_be_accepted_without_losing_work(
    encoder, spoil, sources, text, out, capsys
):
    spoil(lambda matrix: replace(matrix, svh=matrix.svh * torch.nan))
    with pytest.raises(LagunaError, match=r"not written: \S*experts\.0\.\S* \(nan"):
        convert(sources(), out, text, expert_gib=3.05e-4, accept_errors=True)
    spoil(lambda matrix: replace(matrix, svh=matrix.svh * 2))
    with pytest.raises(LagunaError, match="add --accept-errors"):
        convert(sources(), out, text, expert_gib=3.05e-4)
    assert convert(sources(), out, text, expert_gib=3.05e-4, accept_errors=True)
    assert encoder.experts == 8 + 2
    assert capsys.readouterr().out.count("kept over the limit") == 2


def test_several_devices_work_at_once_and_give_the_same_files(
    encoder, sources, text, tmp_path, out, monkeypatch
):
    convert(sources(), tmp_path / "one device", text)
    both_are_busy = threading.Barrier(2, timeout=60)

    def side_by_side(*arguments):
        both_are_busy.wait()
        return encoder(*arguments)

    monkeypatch.setattr(devices, "compute_devices", lambda: [devices.compute_device()] * 2)
    monkeypatch.setattr(encode, "batch_size", lambda *sizes: 2)
    monkeypatch.setattr(encode, "encode_matrices", side_by_side)
    convert(sources(), out, text)
    assert contents(out) == contents(tmp_path / "one device")
