from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks import checkpoints, serve
from benchmarks.client import Workload
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.packs import write_experts_only
from sglang_laguna.testing.random_model import RandomLaguna

SMALL = RandomLaguna(hidden=128, width=128, num_experts=16, sparse_layers=1)


def test_the_mixed_checkpoint_holds_its_four_rates(tmp_path):
    write_experts_only(checkpoints.in_tier(SMALL, "mixed"), tmp_path)
    layer = open_checkpoint(tmp_path).read_layer(1, Placement())
    counts = {str(group.encodings[0]): len(group.ids) for group in layer.groups}
    assert counts == {"K2-mul1": 1, "K3-mul1": 9, "K4-mul1": 5, "K5-mul1": 1}


@pytest.mark.parametrize("tier", ["mixed", "TR3"])
def test_the_stock_model_differs_only_in_its_experts(tier):
    ours = checkpoints.in_tier(SMALL, tier)
    stock = checkpoints.all_hot(ours)
    (group,) = stock.layer_weights(1).groups
    assert str(group.encodings[0]) == "nvfp4" and len(group.ids) == SMALL.num_experts
    assert group.gate.multiplier.equal(group.up.multiplier)
    assert all(it.equal(ours.layer_tensors(1)[name]) for name, it in stock.layer_tensors(1).items())


@pytest.fixture
def history(monkeypatch):
    """Stand-ins for the servers and the client. A server of the backend `broken` never starts."""
    events = []

    @contextmanager
    def start_server(model, device, log, flags, env):
        def wait_for():
            if "broken" in flags:
                raise LagunaError("The server stopped.")

        events.append(("start", log.stem))
        yield SimpleNamespace(name=log.stem, env=env, wait_for=wait_for)
        events.append(("stop", log.stem))

    def decode_figures(server, workload, level):
        events.append(("decode", server.name))
        state = {"memory_usage": {"weight": 9}}
        return {"output_throughput": 100, "server_info": {"internal_states": [state]}}

    def prefill_figures(server, workload):
        return {"median_ttft_ms": 30 if server.env == {"LAGUNA_HYBRID_ACTIVATIONS": "int8"} else 50}

    for function in (start_server, decode_figures, prefill_figures):
        monkeypatch.setattr(serve, function.__name__, function)
    monkeypatch.setattr(serve, "distinct_experts", lambda *arguments: 10)
    return events


def compare(folder, stock_backend, together):
    chosen = serve.contenders("mixed", stock_backend)
    results = {name: {} for name in chosen}
    workload = replace(Workload(), concurrency=(16,), turns=2)
    serve.compare_servers(SMALL, folder, [], workload, folder, chosen, together, results)
    return results


@pytest.mark.parametrize("together", [False, True])
def test_the_servers_take_turns_and_int8_only_prefills(history, tmp_path, together):
    results = compare(tmp_path, "auto", together)
    assert [name for event, name in history if event == "decode"] == ["ours", "stock"] * 2
    first_tokens = {name: figures["first_token_ms"] for name, figures in results.items()}
    assert first_tokens == {"ours": 50, "ours_int8": 30, "stock": 50}
    assert ("weight_gib" in results["ours"]) != together


def test_a_server_that_fails_is_stopped_before_the_others_are_timed(history, tmp_path):
    results = compare(tmp_path, "broken", together=True)
    assert results["stock"] == {"failure": "LagunaError: The server stopped."}
    assert results["ours"]["tokens_per_second"] == {"16": 100}
    assert history.index(("stop", "stock")) < history.index(("decode", "ours"))
