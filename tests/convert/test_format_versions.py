"""What a release wrote must always open. Add a new version beside these files; never rewrite them.

Format 1 is a tiny random Laguna, converted with `--keep-work`. Format 2 is a tiny random Qwen3 at
`--bpw 3.0 --tokens 96`: finished, and stopped after `--layers 0`.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sglang_laguna
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json
from tests.convert.cases import convert, later, same_bytes, write_text

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.mark.parametrize(
    ("folder", "results"),
    [("format-1", "format-1-layer"), ("format-2/finished", "format-2/layer")],
)
def test_a_checkpoint_gives_the_output_that_it_gave(folder, results):
    saved = load_file(GOLDEN / f"{results}.safetensors")
    layer = sglang_laguna.load_layer(GOLDEN / folder, 1, "cpu")
    out = sglang_laguna.hybrid_moe(saved["x"], saved["weights"], saved["ids"], layer)
    torch.testing.assert_close(out, saved["out"])


def test_a_calibration_still_belongs_to_its_checkpoint():
    folder = GOLDEN / "format-1"
    work, tier_map = Work(folder / "work"), open_checkpoint(folder).layout.tier_map
    files, plan = work.layer(1), tier_map.layers[1]
    assert work.conversion_id() == tier_map.conversion_id
    assert tuple(files.split().tail) == plan.tail
    assert tuple(files.stats().saliency) == plan.saliency
    assert tuple(files.inputs().ids.flatten().bincount().tolist()) == plan.routed_tokens


@pytest.fixture
def format_2(tmp_path):
    return shutil.copytree(GOLDEN / "format-2", tmp_path / "format-2")


def record(out):
    return read_json(out / "config.json")["laguna_hybrid"]


@pytest.mark.parametrize("is_repeated", [True, False], ids=["the same command", "no options"])
def test_a_half_done_conversion_resumes_as_it_was_begun(encoder, format_2, is_repeated):
    source, out, finished = (format_2 / it for it in ("source", "half-done", "finished"))
    for folder in (out, finished):
        if is_repeated:
            assert convert(source, folder, format_2 / "text.jsonl", tokens=96, bpw=3.0)
        else:
            assert later(None, source, folder)
    assert len(encoder.tasks) == 4 and not (out / "work").exists()
    for key in ("format_version", "conversion_id", "calibration"):
        assert record(out)[key] == record(finished)[key]
    ours, theirs = (open_checkpoint(it).tensors for it in (out, finished))
    assert ours.names == theirs.names
    for name in (name for name in ours.names if "layers.1.mlp.experts" not in name):
        assert same_bytes(ours.read(name), theirs.read(name))


def test_a_half_done_calibration_goes_on_with_its_own_tokens(encoder, format_2, tmp_path):
    source, out = format_2 / "source", format_2 / "half-done"
    files = Work(out / "work").layer(1)
    before = files.inputs().x.float()
    files.gradients_path.unlink()
    with pytest.raises(LagunaError, match="--calibration"):
        later(None, source, out)
    with pytest.raises(LagunaError, match="--calibration text differs"):
        convert(source, out, write_text(tmp_path / "other.txt"), tokens=96)
    assert convert(source, out, format_2 / "text.jsonl", tokens=96, keep_work=True)
    assert (files.inputs().x - before).norm() < 0.05 * before.norm()


def test_an_array_that_only_python_reads_resumes_as_it_stands(encoder, format_2):
    lines = (format_2 / "text.jsonl").read_text().splitlines()
    (text := format_2 / "text.json").write_text(
        "[" + "".join(f'{line[:-1]}, "score": NaN}},' for line in lines) + "]"
    )
    Work(format_2 / "half-done/work").layer(1).gradients_path.unlink()
    assert convert(format_2 / "source", format_2 / "half-done", text, tokens=96)
    assert (
        record(format_2 / "half-done")["calibration"]
        == record(format_2 / "finished")["calibration"]
    )


def test_another_output_adds_linears_and_leaves_the_half_done_one_its_work(encoder, format_2, out):
    source, work = format_2 / "source", format_2 / "half-done/work"
    options = {"tokens": 96, "bpw": 3.0, "hedge": False, "half_rates": False, "work": work}
    assert convert(source, out, format_2 / "text.jsonl", **options)
    assert record(out)["format_version"] == 3 and len(encoder.tasks) == 4
    assert later(None, source, work.parent)
    assert record(work.parent)["format_version"] == 2 and len(encoder.tasks) == 4
    assert not work.exists()


def test_an_earlier_releases_shared_scratch_is_left_to_the_user(encoder, format_2, out, capsys):
    """It does not say which other outputs have encoded work in it."""
    work = (format_2 / "half-done/work").rename(format_2 / "shared")
    options = {"tokens": 96, "bpw": 3.0, "linear_bits": 16, "work": work}
    assert convert(format_2 / "source", out, format_2 / "text.jsonl", **options)
    assert Work(work).plan_path.exists() and "is not deleted" in capsys.readouterr().out
