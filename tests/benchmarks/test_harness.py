import os
import sys
import time
import types
from dataclasses import replace

import pytest
import torch

from benchmarks.layer import __main__ as layer
from benchmarks.layer import cases
from benchmarks.layer.cases import Case, Model
from benchmarks.layer.events import Timed
from benchmarks.layer.harness import Harness
from benchmarks.layer.inputs import clone_weights, make_batches, make_weights
from benchmarks.layer.results import failures, read_results
from benchmarks.layer.runners import RUNNERS, Runner
from benchmarks.layer.runners.base import Variant
from sglang_laguna.bench import accuracy, gpu
from sglang_laguna.ops import moe
from sglang_laguna.ops.reference import reference_moe

CPU = torch.device("cpu")


class CpuCard:
    """Stands in for the GPU: it runs the calls, and each timing is one more than the last."""

    device, name, l2_bytes = CPU, "NVIDIA Test Card", 100_000
    bytes_per_second, flops_per_second = 1e9, 1e12
    timings = 0

    def capture(self, calls):
        return [call() for call in calls]

    def time(self):
        self.timings += 1
        return float(self.timings)

    def release(self):
        pass

    def raise_if_broken(self):
        pass


def right(weights, batch):
    return reference_moe(batch.x, batch.weights, batch.ids, weights).bfloat16()


def drops_a_route(weights, batch):
    ids = batch.ids.clone()
    ids[-1, 0] = -1
    return right(weights, replace(batch, ids=ids))


def raises(weights, batch):
    raise RuntimeError("no kernel\nfor this shape")


def exits(weights, batch):
    os._exit(7)


def hangs(weights, batch):
    time.sleep(60)


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setitem(cases.MODELS, "laguna-s", Model(8, 2, 128, 256))
    monkeypatch.setattr("sglang_laguna.bench.workload.batch_count", lambda tokens: 2)
    monkeypatch.setattr(gpu, "Gpu", CpuCard)
    # OpenMP's threads do not survive the supervisor's fork.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def add_peer(monkeypatch):
    def add(name, *functions, hybrid=True):
        class Adapter:
            def __init__(self, copies, cases):
                self.copies = list(copies)

            def variants(self, case):
                return {
                    f.__name__: Variant([lambda b, f=f, w=w: f(w, b) for w in self.copies])
                    for f in functions
                }

        monkeypatch.setitem(sys.modules, f"peer_{name}", types.SimpleNamespace(Adapter=Adapter))
        monkeypatch.setitem(RUNNERS, name, Runner(name, f"peer_{name}:Adapter", hybrid, (name,)))

    return add


def run(folder, *runners, extra=""):
    flags = f"--models laguna-s --tp 1 --tiers tr3 --routings uniform --tokens 1 3 {extra}".split()
    status = layer.main([*flags, "--commit", "abc", "--out", str(folder), "--runners", *runners])
    return status, read_results(folder / "test-card.json", "rows")


def test_a_run_writes_the_documented_file(tiny, tmp_path, capsys):
    status, data = run(tmp_path, "ours", "portable", extra="--deterministic")
    assert status == 0
    assert (data["card"], data["commit"]) == ("NVIDIA Test Card", "abc")
    assert "torch" in data["versions"]
    row = data["rows"][0]
    key = [row[name] for name in ("model", "tier", "tp", "routing", "tokens")]
    assert key == ["laguna-s", "TR3", 1, "uniform", 1]
    assert list(row["us"]) == ["ours", "portable", "deterministic"]
    assert isinstance(row["workspace_bytes"], int)
    assert row["resident_bytes"] == row["stored_bytes"] > 8 * 98304 * 3 / 8
    assert row["floors_us"]["flops"] == pytest.approx(2 * 3 * 2 * 128 * 256 / 1e6, abs=0.01)
    # Two experts of 3 x 128 x 256 weights, at between 3 and 4.5 bits each.
    assert 2 * 98304 * 3 / 8e3 < row["floors_us"]["bytes"] < 2 * 98304 * 4.6 / 8e3
    assert "| Ours, portable | 3.0 | 4.0 |" in capsys.readouterr().out


def test_only_right_variants_are_timed_and_the_fastest_counts(tiny, add_peer, tmp_path):
    def right_again(weights, batch):
        return right(weights, batch)

    add_peer("peer", drops_a_route, raises, right, right_again)
    status, data = run(tmp_path, "peer")
    row = data["rows"][0]
    assert status == 1
    assert row["us"] == {"peer": 1.0}
    assert row["variants"]["peer"]["right_again"]["us"] == 2.0
    assert "relative error" in failures(row, "peer")["drops_a_route"]
    assert failures(row, "peer")["raises"] == "RuntimeError: no kernel"


@pytest.mark.parametrize(("fault", "cause"), [(exits, "status 7"), (hangs, "hung for 2 s")])
def test_a_peer_that_kills_the_process_loses_nothing_else(tiny, add_peer, tmp_path, fault, cause):
    add_peer("peer", fault, right)
    status, data = run(tmp_path, "ours", "peer", "portable", extra="--patience 2")
    assert status == 1
    for row in data["rows"]:
        assert set(row["us"]) == {"ours", "peer", "portable"}
        assert cause in failures(row, "peer")[fault.__name__]


def test_a_missing_peer_is_absent_but_a_broken_import_is_a_failure(tiny, monkeypatch, tmp_path):
    monkeypatch.setitem(RUNNERS, "gone", Runner("", "no_such_peer:A", True, ("no_such_peer",)))
    monkeypatch.setitem(RUNNERS, "broken", Runner("", "no_such_helper:A", True, ("torch",)))
    status, data = run(tmp_path, "gone", "ours")
    assert (status, data["absent"]) == (0, {"gone": "no_such_peer is not installed"})
    status, data = run(tmp_path, "broken")
    assert (status, data["absent"]) == (1, {})
    assert "no_such_helper" in failures(data["rows"][0], "broken")["set-up"]


def test_update_keeps_other_timings_and_says_which_run_made_each(tiny, tmp_path):
    run(tmp_path, "ours")
    _, data = run(tmp_path, "portable", extra="--update")
    variants = data["rows"][0]["variants"]
    assert [variants[name]["fused"]["run"] for name in ("ours", "portable")] == [0, 1]
    _, data = run(tmp_path, "portable")
    assert list(data["rows"][0]["us"]) == ["portable"]


def test_tiers_share_a_timing_only_where_the_work_is_the_same(tiny, add_peer):
    add_peer("nvfp4", right, hybrid=False)
    add_peer("hybrid", right)
    chosen = cases.select_cases(["laguna-s"], ["TR3", "TR2"], [1], ["uniform", "skewed"], [2])
    events = []
    Harness(CpuCard(), events.append, {}).run(layer.plan_tasks(chosen, ["nvfp4", "hybrid"]))
    times = {}
    for event in events:
        if isinstance(event, Timed):
            times.setdefault((event.step.runner, event.step.cases[0].routing), set()).add(event.us)
    assert {key: len(values) for key, values in times.items()} == {
        ("nvfp4", "uniform"): 1,
        ("nvfp4", "skewed"): 2,
        ("hybrid", "uniform"): 2,
        ("hybrid", "skewed"): 2,
    }


def test_a_peer_without_a_tail_is_set_up_once_for_all_tiers():
    tasks = layer.plan_tasks(cases.usual_cases(), ["marlin", "exllamav3", "published", "int8"])
    tiers = {}
    for task in tasks:
        if task.cases[0].is_headline:
            tiers.setdefault(task.runner, []).append({case.tier for case in task.cases})
    assert tiers == {
        "marlin": [set(cases.TIERS)],
        "exllamav3": [{"K3-mul1"}, {"K4-mcg"}],
        "published": [{"TR3"}, {"TR2"}],
        "int8": [{"paired"}, {"mixed"}, {"K3-mul1"}],
    }


def test_mixed_has_its_rates_and_shared_vectors_and_a_stock_pack_has_none(monkeypatch):
    monkeypatch.setitem(cases.MODELS, "laguna-s", Model(256, 10, 128, 128))
    mixed, stock = (
        make_weights(Case("laguna-s", tier, 1, "uniform", 1), True, CPU)
        for tier in ("mixed", "K3-mul1")
    )
    counts = {str(group.encodings[0]): len(group.ids) for group in mixed.groups}
    assert counts == {"K3-mul1": 92, "K3.5-mul1": 141, "K4-mul1": 21, "K5-mul1": 2}
    assert sorted(expert for group in mixed.groups for expert in group.ids) == list(range(256))
    for weights, distinct in ((mixed, 1), (stock, 512)):
        vectors = torch.cat([m.suh for group in weights.tail for m in (group.gate, group.up)])
        assert len(vectors.unique(dim=0)) == distinct


@pytest.mark.parametrize("tier", cases.CONVERTED_TIERS)
def test_a_converted_tier_has_the_size_that_it_stands_for(tier):
    sizes = cases.TIERS[tier].group_sizes(256)
    assert sum(sizes.values()) == 256
    assert sum(it.bits * n for it, n in sizes.items()) / 256 == pytest.approx(3.375, abs=0.01)


def test_int8_is_timed_only_where_it_runs_and_against_its_own_reference(
    tiny, monkeypatch, tmp_path
):
    def is_on():
        return os.environ.get("LAGUNA_HYBRID_ACTIVATIONS") == "int8"

    # Stand-ins whose int8 answer is far from the plain one.
    def reference(x, weights, ids, layer, options):
        return x.float() * (2 if options.int8 else 1)

    monkeypatch.setenv("LAGUNA_HYBRID_ACTIVATIONS", "int8")
    monkeypatch.setattr(moe, "uses_int8", lambda layer, rows, top_k: is_on() and rows > 1)
    monkeypatch.setattr(moe, "hybrid_moe", lambda x, *rest: x * (2 if is_on() else 1))
    monkeypatch.setattr(accuracy, "reference_moe", reference)
    status, data = run(tmp_path, "ours", "int8", "portable_int8", extra="--tiers MIXED")
    assert status == 0
    assert [list(row["us"]) for row in data["rows"]] == [
        ["ours"],
        ["ours", "int8", "portable_int8"],
    ]


def test_only_our_runners_get_the_oversized_batch():
    chosen = cases.select_cases(["laguna-s"], ["TR3"], [1], ["uniform"], None)
    ours, marlin = layer.plan_tasks(chosen, ["ours", "marlin"])
    assert (ours.cases[-1].tokens, marlin.cases[-1].tokens) == (81920, 8192)


@pytest.mark.parametrize(("tier", "hot_count", "share"), [("TR3", 64, 0.43), ("TR2", 96, 0.59)])
def test_skewed_routes_favour_the_layers_own_hot_experts(monkeypatch, tier, hot_count, share):
    monkeypatch.setitem(cases.MODELS, "laguna-s", Model(256, 10, 128, 256))
    case = Case("laguna-s", tier, 1, "skewed", 1024)
    hot = list(make_weights(case, True, CPU).hot[0].ids)
    ids = torch.cat([batch.ids for batch in make_batches(case, CPU)])
    counts = ids.flatten().bincount(minlength=256)
    assert len(hot) == hot_count
    assert counts[hot].sum() / ids.numel() == pytest.approx(share, abs=0.01)
    assert counts[hot].max() > 5 * counts[hot].min()
    assert ids.sort().values.diff().min() > 0


def test_copies_share_no_memory(tiny):
    weights = make_weights(Case("laguna-s", "TR3", 1, "uniform", 1), True, CPU)
    copy = clone_weights(weights)
    assert copy.tail[0].up.trellis.data_ptr() != weights.tail[0].up.trellis.data_ptr()
    assert copy.hot[0].down.codes.data_ptr() != weights.hot[0].down.codes.data_ptr()


@pytest.mark.parametrize(("row", "factor"), [(999, 1.05), (0, 0.0), (1, torch.nan)])
def test_the_check_notices_one_bad_row_of_a_large_batch(row, factor):
    out = torch.randn(1000, 128).bfloat16()
    expected = out[torch.arange(256) * 999 // 255].float()
    assert accuracy.check([out], expected, 5e-3) == 0
    out[row] *= factor
    with pytest.raises(accuracy.WrongOutput):
        accuracy.check([out], expected, 5e-3)
