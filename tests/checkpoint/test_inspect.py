import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.cli.inspect import command
from sglang_laguna.testing.random_model import LAGUNA_S
from sglang_laguna.testing.writers import write_hybrid


def test_the_figures_are_those_of_the_files(pristine, run_command):
    report = json.loads(run_command(command, pristine, "--json").stdout)
    experts = other = 0
    for path in pristine.rglob("*.safetensors"):
        for name, tensor in load_file(path).items():
            if name.endswith(("mcg", "input_global_scale")):
                continue
            routed = ".rank" in name or (".experts." in name and "_proj" in name)
            experts, other = experts + routed * tensor.nbytes, other + (not routed) * tensor.nbytes
    assert (report["tier"], report["nominal_bits"], report["compacted"]) == ("TR3", 3.25, True)
    assert report["bits_per_weight"] == pytest.approx(8 * experts / (2 * 8 * 3 * 128 * 256))
    assert report["memory"][0] == {"tp": 1, "expert_bytes": experts, "other_bytes": other}
    assert [rank["tp"] for rank in report["memory"]] == [1, 2]


def test_laguna_s_sizes(tmp_path):
    write_hybrid(LAGUNA_S, tmp_path, weights=False)
    checkpoint, weights = open_checkpoint(tmp_path, weights=False), 47 * 256 * 3 * 3072 * 1024
    assert 8 * checkpoint.expert_bytes() / weights == pytest.approx(3.403, abs=1e-3)
    assert checkpoint.expert_bytes(Placement(0, 2)) == pytest.approx(
        checkpoint.expert_bytes() / 2, 1e-5
    )


def test_a_tp_size_that_attention_cannot_use_is_left_out(model, tmp_path, run_command):
    write_hybrid(replace(model, width=512, sparse_layers=1, heads=(4, 6)), tmp_path)
    report = json.loads(run_command(command, tmp_path, "--json").stdout)
    assert [rank["tp"] for rank in report["memory"]] == [1, 2]


def test_saliency_is_printed_and_drawn(folder, map_path, edit_json, run_command, refused):
    with edit_json(map_path) as document:
        document["layers"]["2"]["saliency"] = [0, 0, 0, 10, 0, 60, 0, 30]
    picture = folder / "plot.svg"
    result = run_command(command, folder, "--plot", picture)
    assert "5 (60%), 7 (30%), 3 (10%)" in result.stdout.splitlines()[-1]
    assert "saliency" in picture.read_text()
    with refused("plot.txt", "picture format"):
        run_command(command, folder, "--plot", folder / "plot.txt")


def test_a_fault_in_the_data_is_refused_as_loading_would(
    folder, edit_tensors, run_command, refused
):
    path = max(folder.rglob("expert-*"))
    with edit_tensors(path) as (tensors, _):
        tensors["up_proj.rank0.suh"][0] = torch.nan
    with refused(f"{path}: up_proj.rank0.suh holds a scale that is not finite."):
        run_command(command, folder)
