import json
import shutil
from dataclasses import replace

import pytest
import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.cli.verify import command
from sglang_laguna.ops.schedule import Problem, choose_schedule
from sglang_laguna.reports import verify
from sglang_laguna.storage.checksums import file_digest, write_checksums
from sglang_laguna.testing.writers import write_hybrid
from tests.checkpoint.packs import GOLDEN, zero


@pytest.fixture
def full(model, tmp_path):
    write_hybrid(model, tmp_path, compact=False)
    return tmp_path


def test_a_tail_that_approximates_its_base_passes(full, run_command):
    result = run_command(command, full, "--device", "cpu")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[-1] == "2 passed, 0 failed, 2 skipped."


def test_json_holds_every_check(full, run_command):
    report = json.loads(run_command(command, full, "--device", "cpu", "--json").stdout)
    assert (report["passed"], report["failed"], report["skipped"]) == (2, 0, 2)
    assert [check["passed"] for check in report["checks"]] == [None, True, None, True]


@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(256, 10), (256, 8), (128, 8), (32, 8)])
def test_the_row_counts_reach_every_tile_shape(experts, top_k, hopper):
    problems = (Problem(rows, top_k, experts, False, False) for rows in verify.ROW_COUNTS)
    heights = {choose_schedule(problem, hopper).tile_rows for problem in problems}
    assert heights == {1, 4, 8, 64, 192}


def test_one_foreign_matrix_fails(full, edit_tensors, run_command):
    path = max(full.rglob("expert-*"))
    with edit_tensors(path) as (tensors, _):
        tensors["down_proj.rank1.trellis"] ^= 0x1234
    result = run_command(command, full, "--device", "cpu")
    assert result.exit_code == 1
    assert "MISMATCH  layer 2" in result.stdout
    assert f"expert {int(path.stem[-3:])}'s down matrix" in result.stdout
    assert run_command(command, full, "--device", "cpu", "--layer", 1).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "cpu"], "Nothing was compared"),
        (["--device", "cuda:99"], "no CUDA GPU"),
        (["--device", "gpu"], "must be cuda, cuda:N or cpu"),
        (["--device", "cpu", "--layer", 0], "no entry for layer 0"),
        (["--device", "cpu", "--tp-size", 4], "the TP sizes that work are 1, 2"),
    ],
)
def test_it_never_passes_without_checking(pristine, run_command, refused, arguments, cause):
    with refused(cause):
        run_command(command, pristine, *arguments)


def test_the_default_layers_cover_every_bit_width(model, tmp_path):
    custom = replace(model, sparse_layers=9, custom={2: (1, 2), 3: (1, 2), 7: (0, 4), 9: (8, 4)})
    write_hybrid(custom, tmp_path, weights=False)
    assert verify.default_layers(open_checkpoint(tmp_path, weights=False)) == [1, 2, 5, 7, 9]


@pytest.mark.parametrize(
    ("rows", "factor", "passed"),
    [
        (slice(None), 1.004, True),
        (slice(None), 1.006, False),
        (7, 1.02, False),
        (7, torch.nan, False),
    ],
)
def test_the_limits_hold_overall_and_by_row(rows, factor, passed):
    out = torch.ones(1000, 8)
    out[rows] *= factor
    assert verify.compare(1, "", out, torch.ones(1000, 8)).passed is passed


@pytest.mark.gpu
@pytest.mark.parametrize("arguments", [[], ["--dtype", "float16", "--tp-size", 2]])
def test_the_cuda_path_passes(full, run_command, arguments):
    result = run_command(command, full, *arguments)
    assert result.exit_code == 0, result.stdout
    assert result.stdout.splitlines()[-1] == "38 passed, 0 failed, 0 skipped."


@pytest.mark.gpu
def test_a_cuda_path_that_drops_the_tail_fails(pristine, run_command, monkeypatch):
    prepare = verify.prepare_layer
    monkeypatch.setattr(verify, "prepare_layer", lambda w, to: prepare(replace(w, tail=()), to))
    result = run_command(command, pristine, "--layer", 1)
    assert result.exit_code == 1
    assert "4099 rows, graph" in next(
        line for line in reversed(result.stdout.splitlines()) if line.startswith("MISMATCH")
    )


def test_checksums_notice_one_flipped_bit_and_a_lost_file(folder, run_command, monkeypatch):
    files = [*folder.rglob("*.safetensors"), folder / "tokenizer.json"]
    write_checksums(folder, {path: file_digest(path) for path in files})
    tail = (folder / "tail").rename(folder.with_name("elsewhere"))
    monkeypatch.setenv("LAGUNA_HYBRID_TAIL_DIR", str(tail))
    result = run_command(command, folder, "--device", "cpu")
    assert result.exit_code == 0 and f"{len(files)} files are as they were written" in result.stdout
    data = bytearray((flipped := max(tail.rglob("expert-*"))).read_bytes())
    data[-1] ^= 1
    flipped.write_bytes(data)
    (folder / "tokenizer.json").unlink()
    result = run_command(command, folder, "--device", "cpu")
    assert result.exit_code == 1
    assert (
        f"{flipped.name} differs" in result.stdout and "tokenizer.json is missing" in result.stdout
    )


PACK = GOLDEN / "packs/qwen3-mixed"


def test_the_default_linears_are_the_layers_and_one_of_every_other_kind():
    attention = {f"model.layers.1.self_attn.{letter}_proj" for letter in "qkvo"}
    assert set(verify.default_linears(open_checkpoint(PACK), [1])) == {"lm_head", *attention}


@pytest.mark.parametrize("name", ["lm_head.trellis", "model.layers.1.self_attn.k_proj.trellis"])
def test_a_hole_in_a_linear_is_found(tmp_path, run_command, refused, name):
    folder = shutil.copytree(PACK, tmp_path / "pack")
    zero(open_checkpoint(folder).tensors[name], 512, 1024)
    with refused(name, "run of zeros"):
        run_command(command, folder, "--device", "cpu")


def test_a_linear_that_is_wrong_at_one_batch_size_fails(monkeypatch):
    weights, run = open_checkpoint(PACK).layout.dense["lm_head"].read(), verify.packed_linear
    arguments = "lm_head", weights, torch.device("cpu"), torch.bfloat16
    assert verify.check_linear(*arguments).passed
    monkeypatch.setattr(
        verify, "packed_linear", lambda x, linear: run(x, linear) * (1.02 if len(x) == 97 else 1)
    )
    assert str(verify.check_linear(*arguments)).startswith("MISMATCH  lm_head, 97 rows, eager")


@pytest.mark.gpu
@pytest.mark.parametrize("arguments", [[], ["--dtype", "float16", "--tp-size", 2]])
def test_packed_linears_pass_on_the_gpu(run_command, arguments):
    result = run_command(command, PACK, *arguments)
    assert result.exit_code == 0, result.stdout
    assert result.stdout.count(", up to 4099 rows") == 9
