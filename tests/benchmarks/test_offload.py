"""The benchmarks of offloading."""

import json
import random
from contextlib import nullcontext
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

from benchmarks.offload import replay, serve
from benchmarks.offload.bars import offload_verdicts
from benchmarks.provenance import RESULTS
from benchmarks.report import __main__ as report
from benchmarks.serve import models, run
from benchmarks.serve.timing import missed_bytes_a_step
from benchmarks.serve.turn import Turn
from sglang_laguna.testing.random_model import LAGUNA_S
from sglang_laguna.units import GIB
from tests.backend.conftest import probe  # noqa: F401
from tests.benchmarks.test_serve import SHORT, SMALL


def test_the_best_possible_is_what_a_whole_search_finds():
    rng = random.Random(0)
    for _ in range(20):
        steps = [set(rng.sample(range(6), 2)) for _ in range(10)]
        costs = dict.fromkeys(map(frozenset, combinations(range(6), 3)), 0)
        for step in steps:
            costs = {
                after: min(
                    it + len(step - held) for held, it in costs.items() if after <= held | step
                )
                for after in costs
            }
        assert replay.fewest_misses(steps, 3) == min(costs.values())


def test_a_cache_follows_a_change_that_a_fixed_set_cannot():
    routes = torch.tensor([0, 1, 2, 3]).view(4, 1, 1, 1).expand(4, 100, 1, 1)
    rates = replay.replay(routes, requests=1, share=0.25)
    assert (rates["fixed"], rates["fixed_in_hindsight"]) == (1, 0.5)
    assert (rates["best"], rates["least_recent"]) == (1 / 200, 2 / 200)
    assert 2 / 200 < rates["ours"] < 0.15


def test_on_granite_ours_misses_no_more_than_a_fixed_set():
    rows = json.loads((RESULTS / "offload/granite-replay.json").read_text())["miss_rates"]
    assert len(rows) == 6 and all(row["best"] < row["ours"] <= row["fixed"] for row in rows)


def test_the_skewed_routers_are_about_as_uneven_as_granites():
    model = serve.SkewedLaguna(num_experts=LAGUNA_S.num_experts, top_k=LAGUNA_S.top_k)
    router, bias = list(model.layer_tensors(1).values())[-2:]
    x = torch.randn(4000, model.hidden, generator=torch.Generator().manual_seed(0))
    routes = ((x @ router.float().T).sigmoid() + bias).topk(model.top_k).indices
    counts = routes.flatten().bincount(minlength=model.num_experts).sort().values
    assert counts[model.num_experts // 2 :].sum() / counts.sum() == pytest.approx(0.75, abs=0.03)


def test_missed_bytes_are_those_of_steady_steps():
    workload = replace(SHORT, requests=(1, 4), untimed_tokens=2)
    lone = [(1, total) for total in (0, 900, 1000, 1010, 1020, 1030, 1031, 1032)]
    four = [(4, 5000 + 40 * step) for step in range(8)]
    steps = [*lone, (3, 4000), *four, (1, 9000), (1, 99999)]
    assert missed_bytes_a_step(steps, workload) == {"1": 10, "4": 40}


def test_each_server_ends_within_a_gib_below_the_limit(tmp_path, monkeypatch, capsys):
    def take_turns(contenders, patience):
        for name, it in contenders.items():
            yield from take_turn(name, it)

    def take_turn(name, it):
        figures = {"tokens_per_second": {"1": 200, "4": 500}, "first_token_ms": 200}
        if name == "resident":
            yield name, figures | {"card_bytes": 45.5 * GIB}
        elif name == "offloaded":
            freed = int(it.arguments[-1]) * GIB
            figures = {"tokens_per_second": {"1": 100, "4": 160}, "first_token_ms": 550}
            figures |= {"missed_bytes_a_step": {"1": 2e8, "4": 6e8}, "offloaded_bytes": 25e9}
            yield name, figures | {"card_bytes": 46.2 * GIB - freed}
        else:
            freed = int(it.env["EXL3_MOE_CPU_SPLIT"]) * 47 * 3538944
            yield name, figures | {"card_bytes": 44 * GIB - freed}

    card = SimpleNamespace(name="NVIDIA H100", uuid="one")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    stand_ins = {"write_pack": lambda *_: None, "pack_bytes": lambda _: 42 * GIB}
    stand_ins |= {"started": lambda *given: nullcontext(given[-1]), "take_turns": take_turns}
    for name, stand_in in (stand_ins | {"link_gb_s": lambda: 50}).items():
        monkeypatch.setattr(serve, name, stand_in)
    assert serve.main(f"--commit abc --out {tmp_path} --logs {tmp_path}".split()) == 0

    data = json.loads((path := tmp_path / "h100-serve-offload.json").read_text())
    assert data["servers"]["offloaded"]["arguments"][-2:] == ["--cpu-offload-gb", "23"]
    assert data["servers"]["exllamav3"]["env"]["EXL3_MOE_CPU_SPLIT"] == "132"
    steps, peer, first_token, memory = offload_verdicts(data)
    assert list(steps.values.values()) == pytest.approx([10 / (5 + 4), 25 / (8 + 12)])
    assert (peer.figure, first_token.figure, memory.status) == (2, 1.1, "met")
    assert report.main([str(path)]) == 1
    assert "missed at: 4 requests (1.25)" in capsys.readouterr().out


@pytest.mark.server
@pytest.mark.thorough
def test_a_real_engines_misses_are_measured(probe, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PYTHONPATH", str(probe), prepend=":")
    monkeypatch.setenv("LAGUNA_PROBE_OFFLOAD_UNIT", "100000")
    model = serve.SkewedLaguna(**vars(replace(SMALL, sparse_layers=3)))
    models.write_pack(model, tmp_path / "pack")
    on_cpu = "--device cpu --attention-backend torch_native --disable-hybrid-swa-memory"
    contender = serve.offloaded(2)
    flags = [*run.sglang_arguments(SHORT), *contender.arguments, *on_cpu.split()]
    turn = Turn("sglang", tmp_path / "pack", model.vocab, SHORT, tmp_path, flags, device="cpu")
    with run.started({"offloaded": turn}, tmp_path, {"offloaded": contender}) as workers:
        ((_, figures),) = run.take_turns(workers, patience=600)
    assert "failure" not in figures
    assert 0 < figures["missed_bytes_a_step"]["1"] < figures["missed_bytes_a_step"]["4"]
    assert figures["offloaded_bytes"] >= 200000
