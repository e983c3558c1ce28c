"""`sglang-laguna bench`, on a stand-in for the card, and on a real one."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from sglang_laguna.bench import gpu, layer, linear, workload
from sglang_laguna.cli.main import app
from sglang_laguna.ops import cuda
from tests.benchmarks.test_harness import CpuCard

PACK = Path(__file__).parents[1] / "golden/packs/qwen3-mixed"


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def card(monkeypatch):
    facts = SimpleNamespace(
        name="Test Card", major=12, minor=0, total_memory=2**35, multi_processor_count=170
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    monkeypatch.setattr(gpu, "Gpu", CpuCard)
    monkeypatch.setattr(cuda, "_expected", set())
    monkeypatch.setattr(layer, "TOKENS", (1, 5))
    monkeypatch.setattr(layer, "LAGUNA_S", layer.Sizes(128, 256, num_experts=4, top_k=2))
    monkeypatch.setattr(workload, "batch_count", lambda tokens: 2)


def test_the_block_has_the_card_the_versions_and_the_times_beside_their_floors(card):
    result = bench()
    lines = result.stdout.splitlines()
    assert result.exit_code == 0 and lines[0] == lines[-1] == "```"
    assert "Test Card, sm_120, 32.0 GiB" in lines[1] and "torch " in result.stdout
    tokens, us, bytes_floor, flops_floor, *_ = lines[-7].split()
    # Two experts of 3 x 128 x 256 weights at 3 bits with their vectors, at 1 GB/s and 1 TFLOP/s.
    assert (tokens, us, bytes_floor, flops_floor) == ("1", "1.0", "78.8", "0.4")
    assert lines[-2].startswith("PASS")


def test_a_checkpoint_gives_the_sizes_and_the_encodings(card):
    report = json.loads(bench(PACK, "--json", "--tp-size", 2).stdout)
    assert report["passed"] and [timing["tokens"] for timing in report["timings"]] == [1, 5] * 2
    assert [timing["kernels"] for timing in report["timings"]][1:3] == ["reference", "linear"]
    assert "-mul1" in report["linear"]
    assert report["layer"].startswith("qwen3_moe") and "x 128," in report["layer"]
    assert report["layer"].count("-mul1") > 1


def test_a_wrong_answer_is_not_timed_and_fails(card, monkeypatch):
    right = layer.hybrid_moe
    monkeypatch.setattr(
        layer, "hybrid_moe", lambda x, *rest: right(x, *rest) * (1.02 if len(x) == 5 else 1)
    )
    result = bench()
    assert result.exit_code == 1 and "     5  MISMATCH: relative error" in result.stdout
    assert "FAIL" in result.stdout


def test_a_wrong_linear_fails_too_unless_linears_are_decoded(card, monkeypatch):
    right = linear.packed_linear
    monkeypatch.setattr(linear, "packed_linear", lambda *call: right(*call) * 1.02)
    result = bench()
    assert result.exit_code == 1 and result.stdout.count("in the worst row (linear)") == 2
    monkeypatch.setenv("LAGUNA_HYBRID_LINEARS", "decoded")
    assert bench().exit_code == 0


@pytest.mark.gpu
def test_on_a_card_no_time_is_far_below_its_floor():
    stream = torch.cuda.current_stream()
    report = json.loads(bench("--json").stdout)
    torch.cuda.set_stream(stream)
    assert report["passed"]
    for timing in report["timings"]:
        assert timing["us"] > 0.8 * max(timing["byte_floor_us"], timing["flop_floor_us"])
