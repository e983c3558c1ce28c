"""What goes into a result, and that it arrives whole."""

import shutil
import subprocess

import pytest
import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert import preflight, steps
from sglang_laguna.convert.data import defaults
from sglang_laguna.convert.outputs.companions import find_companions
from sglang_laguna.convert.quantizers import gpu_search
from sglang_laguna.convert.quantizers.cpu_search import compiled_search
from sglang_laguna.convert.work.records import read_tensors, write_tensors
from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.evaluate import evaluate
from sglang_laguna.storage import files
from sglang_laguna.storage.checksums import (
    changed_files,
    file_digest,
    read_checksums,
    write_checksums,
)
from sglang_laguna.storage.tensor_folder import TensorFolder, write_index
from tests.convert.cases import convert, edited_copy, same_bytes

RECIPES = pytest.mark.parametrize("options", [{}, {"bpw": 3.3}], ids=["tier", "bpw"])


def make_hole(path):
    with path.open("r+b") as file:
        file.seek(-300, 2)
        file.write(bytes(64))


@pytest.mark.parametrize(
    ("options", "name"), [({"bpw": 3.3}, ".model-0"), ({}, ".model-00002"), ({}, ".expert-")]
)
def test_a_hole_in_a_file_being_written_is_not_checksummed(
    encoder, sources, text, out, monkeypatch, options, name
):
    save_file, damaged = files.save_file, []

    def save_with_a_hole(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if path.name.startswith(name) and not damaged:
            make_hole(path)
            damaged.append(path.with_name(path.name[1:].rsplit(".", 2)[0]))

    monkeypatch.setattr(files, "save_file", save_with_a_hole)
    with pytest.raises(LagunaError, match="Delete it") as refusal:
        convert(sources("qwen"), out, text, **options)
    assert str(damaged[0]) in str(refusal.value) and not (out / "config.json").exists()
    damaged[0].unlink()
    assert convert(sources("qwen"), out, text, **options)
    assert not list(changed_files(out, read_checksums(out)))


def test_a_source_that_differs_from_its_recorded_hash_is_refused(sources, text, tmp_path, out):
    source = shutil.copytree(sources("qwen"), tmp_path / "source")
    shard = source / "model.safetensors"
    write_checksums(source, {shard: file_digest(shard)})
    make_hole(shard)
    with pytest.raises(LagunaError, match="SHA-256 differs"):
        convert(source, out, text)


def test_a_scratch_tensor_of_any_size_is_checked(tmp_path):
    path = tmp_path / "states.safetensors"
    write_tensors(path, {"hidden": torch.ones((1 << 28) + 1, dtype=torch.uint8)}, "origin")
    make_hole(path)
    with pytest.raises(LagunaError, match="is damaged"):
        read_tensors(path, "calibrate", "origin")
    path.unlink()


def test_only_what_a_model_needs_goes_with_it(tmp_path):
    needed = {
        "tokenizer.json": "{}",
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
        "words.py": "from .letters import ALL\n",
        "letters.py": "",
        "TERMS_OF_USE.txt": "",
        "THIRD_PARTY_NOTICES.txt": "",
    }
    private = ["chats.json", "notes.txt", "search_terms.txt", "policy_chats.jsonl", "train.py"]
    private += ["trainer_state.json", "licence_questions.txt"]
    for name, content in (needed | dict.fromkeys(private, "")).items():
        (tmp_path / name).write_text(content)
    found = find_companions(tmp_path, tmp_path / "licence_questions.txt")
    assert set(map(str, found)) == needed.keys()


def test_a_scratch_folder_that_is_kept_in_the_result_is_not_uploaded(sources, text, out):
    convert(sources("qwen"), out, text, hot_layers="all", keep_work=True)
    subprocess.run(["git", "init", "-q", out], check=True)
    added = subprocess.check_output(["git", "add", "--dry-run", "."], cwd=out, text=True)
    assert (out / "work").exists() and "config.json" in added and "work/" not in added


@RECIPES
def test_unlisted_mtp_is_copied_and_the_calibration_text_is_not(
    encoder, sources, text, tmp_path, out, options
):
    source = shutil.copytree(sources("qwen"), tmp_path / "source")
    write_index(source)
    files.save_tensors(source / "mtp.safetensors", {"mtp.fc.weight": (fc := torch.rand(8, 16))})
    files.save_tensors(source / "consolidated.safetensors", {"layers.0.wq": fc})
    assert convert(source, out, shutil.copy(text, source), **options)
    assert same_bytes(TensorFolder(out).read("mtp.fc.weight"), fc)
    assert (
        "layers.0.wq" not in TensorFolder(out, use_index=False) and not (out / text.name).exists()
    )
    (source / "mtp.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(LagunaError, match=r"mtp\.safetensors"):
        convert(source, tmp_path / "again", text, **options)
    assert not (tmp_path / "again").exists()


@RECIPES
def test_experts_with_next_to_no_weights_convert(encoder, sources, text, tmp_path, out, options):
    sizes = {"0.mlp.experts.1.": 1e-8, "0.mlp.experts.2.down": 2e-7, "1.mlp.experts.0.": 1e-20}
    sizes |= {"1.mlp.experts.3.up": 5e-8}

    def shrink(tensors):
        for name, tensor in tensors.items():
            for size in (size for part, size in sizes.items() if part in name):
                tensor *= size / tensor.std()

    source = edited_copy(sources("qwen"), tmp_path / "source", shrink)
    assert convert(source, out, text, **options)
    assert open_checkpoint(out).layers == [0, 1]
    assert evaluate(str(out), str(source), text, 256).kl_divergence < 0.03


def test_tiny_weights_that_large_ones_make_up_for_are_not_dropped(
    encoder, sources, text, tmp_path, out
):
    def rescale(tensors):
        tensors["model.layers.0.mlp.experts.1.up_proj.weight"] *= 1e-7
        tensors["model.layers.0.mlp.experts.1.down_proj.weight"] *= 1e5

    with pytest.raises(LagunaError, match=r"were not written: \S+experts\.1\.gate_proj\+up_proj "):
        convert(edited_copy(sources("qwen"), tmp_path / "source", rescale), out, text, bpw=3.3)


def test_a_dry_run_needs_neither_the_corpus_nor_nvcc(sources, out, monkeypatch, capsys):
    monkeypatch.setattr(preflight, "compute_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(defaults, "find_spec", lambda name: None)
    monkeypatch.setattr(gpu_search, "card_arch", lambda device: 90)
    monkeypatch.setattr("sglang_laguna.ops.toolkit._candidates", list)
    assert not convert(sources("qwen"), out, None, bpw=3.0, dry_run=True)
    said = capsys.readouterr().out
    assert said.count("Before the real run") == 2 and "the whole model" in said


def test_compiling_is_announced_and_is_not_timed_as_encoding(
    encoder, sources, text, out, monkeypatch, capsys
):
    progress = steps.progress

    def checked(stage, *arguments):
        assert "Compiling" in capsys.readouterr().out or stage != "encode"
        searches.append(compiled_search.cache_info().misses)
        return progress(stage, *arguments)

    searches = []
    compiled_search.cache_clear()
    monkeypatch.setattr(steps, "progress", checked)
    convert(sources("qwen"), out, text, bpw=3.0, rates="3")
    assert searches == [2]
