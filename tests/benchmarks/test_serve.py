import json
import os
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from benchmarks.serve import __main__ as command
from benchmarks.serve import models, run
from benchmarks.serve.timing import Workload, decode_rates, mean_distinct, steady_rates
from benchmarks.serve.turn import Turn, Worker
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.testing.random_model import RandomLaguna

SMALL = RandomLaguna(hidden=128, width=128, dense_width=128, num_experts=16)
SHORT = Workload(
    requests=(1, 4),
    prompt_tokens=4,
    output_tokens=20,
    untimed_tokens=4,
    long_prompt_tokens=128,
    long_prompts=1,
    routed_requests=4,
    cache_tokens=1024,
)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pack")
    models.write_pack(SMALL, folder)
    return folder


def test_the_pack_is_a_stock_one_at_its_three_rates(pack):
    checkpoint = open_checkpoint(pack)
    (experts,) = checkpoint.read_layer(2, Placement()).groups
    assert set(map(str, experts.encodings)) == {"K3-mul1"} and len(experts.ids) == 16
    assert (checkpoint.layout.name, checkpoint.up_scales[2]) == ("stock", 128)
    tensors = checkpoint.tensors
    bits = {it: tensors.info(f"{it}.trellis").shape[2] // 16 for it in checkpoint.layout.dense}
    assert bits.pop("lm_head") == 6
    assert list(bits.values()) == [4] * 7 * 3
    routers = [tensors.read(f"model.layers.{layer}.mlp.gate.weight") for layer in (1, 2)]
    assert not routers[0].equal(routers[1])
    on_disk = sum(shard.stat().st_size for shard in tensors.shards)
    assert 0.9 * on_disk < models.pack_bytes(pack) < on_disk


def test_the_paired_pack_is_stored_as_convert_stores_it(tmp_path):
    models.write_pack(replace(SMALL, num_experts=64, sparse_layers=1), tmp_path, models.PAIRED)
    checkpoint = open_checkpoint(tmp_path)
    layer = checkpoint.read_layer(1, Placement())
    assert layer.encodings == {it for it, n in models.PAIRED.experts.group_sizes(64).items() if n}
    assert len(layer.encodings) == 4
    assert checkpoint.layout.shares_vectors and checkpoint.up_scales.get(1, 1) == 1
    assert set(map(str, checkpoint.linear_encodings)) == {"K6-mul1"}
    assert len(torch.cat([group.up.suh for group in layer.tail]).unique(dim=0)) == 1
    for group in layer.tail:
        gate, up, down = (it.square().sum(1).mean().sqrt() for it in group.dequantize(0))
        assert [gate, up, down / 0.2] == pytest.approx([1.08] * 3, rel=0.15)


def test_a_finished_pack_is_reused_and_nothing_else_is_overwritten(pack, tmp_path):
    written = {path: path.stat().st_mtime_ns for path in pack.iterdir()}
    models.write_pack(SMALL, pack)
    (tmp_path / "model-00000.safetensors").write_text("a user's")
    for folder in (pack, tmp_path):
        with pytest.raises(LagunaError, match="something other than this pack"):
            models.write_pack(replace(SMALL, sparse_layers=1), folder)
    assert written == {path: path.stat().st_mtime_ns for path in pack.iterdir()}


@pytest.mark.parametrize(("stem", "gain"), [("w13", 1), ("w2", 0.2)])
def test_nvfp4_experts_are_drawn_at_the_packs_magnitude(stem, gain):
    stored = {
        "packed": torch.zeros(2, 64, 128, dtype=torch.uint8),
        "scale": torch.zeros(2, 64, 16, dtype=torch.float8_e4m3fn),
        "global_scale": torch.zeros(2),
    }
    layer = torch.nn.Module()
    for suffix, tensor in stored.items():
        layer.register_parameter(f"{stem}_weight_{suffix}", torch.nn.Parameter(tensor, False))
    models.draw_weights(layer)
    codes, scales, divisor = stored.values()
    weight = Nvfp4Matrix(codes[0], scales[0], 1 / divisor[0]).dequantize()
    assert weight.std() * 256**0.5 == pytest.approx(gain, rel=0.3)
    assert divisor[0] == divisor[1]


def test_a_rate_leaves_out_the_start_and_a_stall():
    def progress(joins):
        seconds = joins + 0.01 * np.arange(192) + 0.1 * (np.arange(192) >= 100)
        return list(zip(seconds, range(1, 193), strict=True))[3::4]

    rates = steady_rates([progress(5.0), progress(5.1)], Workload())
    assert np.median(rates) == pytest.approx(200) and min(rates) < 180
    with pytest.raises(LagunaError, match="never ran all 2 requests at once"):
        steady_rates([progress(5), progress(7)], Workload())


def test_a_request_that_ends_early_gives_no_rate():
    with pytest.raises(LagunaError, match="after 7 of its 20 tokens"):
        decode_rates(lambda prompts, new: iter([(0, new), (1, 7)]), SHORT, 2, 512)


def test_distinct_experts_are_counted_for_each_step_and_layer():
    first_step, second_step = [[0, 1], [1, 0], [1, 0]], [[0, 1], [2, 3], [3, 4]]
    routes = np.array([first_step, second_step]).swapaxes(0, 1)[None]
    assert mean_distinct(routes) == (2 + 5) / 2


def test_runs_of_some_servers_add_up_to_one_file(tmp_path, monkeypatch, capsys):
    def take_turns(turns, patience):
        for name, turn in turns.items():
            config = json.loads((turn.model / "config.json").read_text())
            yield name, {"method": config["quantization_config"]["quant_method"]}

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    card = SimpleNamespace(name="NVIDIA H100", uuid="one")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(command, "LAGUNA_S", SMALL)
    monkeypatch.setattr(command, "started", lambda turns, logs: nullcontext(turns))
    monkeypatch.setattr(command, "take_turns", take_turns)
    flags = f"--layers 2 --commit abc --out {tmp_path} --logs {tmp_path} --servers".split()
    assert command.main([*flags, "nvfp4", "packed"]) == command.main([*flags, "paired"]) == 0
    servers = json.loads((tmp_path / "h100-serve-2-layers.json").read_text())["servers"]
    assert [(name, it["method"], "pack_bytes" in it) for name, it in servers.items()] == [
        ("packed", "exl3", True),
        ("nvfp4", "compressed-tensors", False),
        ("paired", "exl3", True),
    ]
    assert servers["paired"]["pack_bytes"] > servers["packed"]["pack_bytes"]

    monkeypatch.setattr(command, "Workload", lambda: SHORT)
    with pytest.raises(SystemExit):
        command.main([*flags, "packed"])
    assert "measured in another setting" in capsys.readouterr().err


WAIT = "touch waiting; until [ -e go ]; do sleep 0.02; done; "
SCRIPTS = {
    "unimportable": "echo no such module; exit 3",
    "hung": WAIT + "echo '{\"weight_bytes\": 9}' > figures.json; sleep 60 & echo $! > child; wait",
    "good": WAIT + "echo '{\"first_token_ms\": 5}' > figures.json; touch finished; sleep 60",
}


def test_a_failure_loses_one_server_and_none_of_its_earlier_figures(tmp_path, capsys):
    workers = {}
    for name, script in SCRIPTS.items():
        (folder := tmp_path / name).mkdir()
        turn = Turn("sglang", folder, 512, SHORT, folder, device="cpu")
        command = ["sh", "-c", f"cd {folder}; head -c1 >/dev/null; {script}"]
        workers[name] = Worker(turn, folder / "log", os.environ, command)
    figures = {}
    for name, found in run.take_turns(workers, patience=2):
        figures[name] = found
        assert (tmp_path / "good" / "go").exists() == (name == "good")
    assert figures == {
        "unimportable": {"failure": "It stopped with status 3."},
        "hung": {"weight_bytes": 9, "failure": "It outlasted --patience."},
        "good": {"first_token_ms": 5, "card_bytes": 0},
    }
    assert "no such module" in capsys.readouterr().err
    child = int((tmp_path / "hung" / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.server
@pytest.mark.parametrize("name", ["packed", pytest.param("nvfp4", marks=pytest.mark.thorough)])
def test_a_real_engine_is_measured(pack, tmp_path, name):
    if name == "nvfp4":  # no CPU has Marlin, so its experts are 16-bit here
        models.write_config(SMALL, pack := tmp_path / "model", {})
    on_cpu = "--device cpu --attention-backend torch_native --disable-hybrid-swa-memory"
    flags = [*run.sglang_arguments(SHORT), *run.CONTENDERS[name].arguments, *on_cpu.split()]
    turn = Turn("sglang", pack, SMALL.vocab, SHORT, tmp_path, flags, profile=True, device="cpu")
    with run.started({name: turn}, tmp_path) as workers:
        ((_, figures),) = run.take_turns(workers, patience=600)
    assert "failure" not in figures
    assert list(figures["tokens_per_second"]) == ["1", "4"]
    assert figures["first_token_ms"] > 0
    # Four requests that each choose 2 of 16 at random use 6.6.
    assert figures["distinct_experts"] == pytest.approx(6.6, abs=0.7)
    calls = {kernel["name"]: kernel["calls"] for kernel in figures["kernels"]}
    assert calls["aten::embedding"] == 1
