"""Which files make up a model, when a folder holds those of several."""

import json
import os
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.storage.tensor_folder import INDEX_NAME, TensorFolder
from tests.checkpoint import packs
from tests.checkpoint.test_layouts import LIMITS, error

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
OLD = "model-00001-of-00001.safetensors"


@pytest.mark.parametrize("name", ["experts-only", "sliced-hot", "selective"])
def test_an_older_revision_does_not_stand_in_for_a_missing_shard(tmp_path, refused, name):
    pack = packs.PACKS[name]()
    (pack.write(tmp_path) / pack.shards[1]).rename(tmp_path / OLD)
    with refused(f"the shard '{pack.shards[1]}' is missing"):
        open_checkpoint(tmp_path)


def test_a_superseded_copy_does_not_stand_in_for_a_missing_overlay(tmp_path, refused, edit_json):
    with edit_json(packs.experts_only(128).write(tmp_path) / INDEX_NAME) as index:
        index["weight_map"]["model.norm.weight"] = "overlay.safetensors"
    with refused("the shard 'overlay.safetensors' is missing"):
        open_checkpoint(tmp_path)


def test_a_hot_copy_does_not_stand_in_for_a_missing_trellis(tmp_path, refused, edit_json):
    with edit_json(packs.sliced_with_hot().write(tmp_path) / INDEX_NAME) as index:
        index["weight_map"]["model.layers.0.mlp.experts.2.up_proj.rank0.trellis"] = "t.safetensors"
    with refused("the shard 't.safetensors' is missing"):
        open_checkpoint(tmp_path)


def test_a_shard_of_the_source_gives_only_what_packs_leave_out(tmp_path):
    packs.experts_only(128).write(tmp_path)
    names = ["model.norm.weight", "model.layers.0.self_attn.qkv.weight", "mtp.norm.weight"]
    save_file({name: torch.ones(2) for name in names}, tmp_path / OLD)
    assert open_checkpoint(tmp_path).layout.other_names == ["model.norm.weight", "mtp.norm.weight"]


@pytest.mark.parametrize("layout", ["pack", "published"])
def test_a_shard_of_another_conversion_is_refused(folder, tmp_path, refused, layout):
    if layout == "pack":
        marker = {"format_version": 2, "conversion_id": "ours"}
        folder = packs.experts_only(128, laguna_hybrid=marker).write(tmp_path / "pack")
    odd, *others = sorted(folder.glob("*.safetensors"))
    for shard in (odd, *others):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        save_file(tensors, shard, {"conversion_id": "theirs" if shard == odd else "ours"})
    with refused(f"{odd}: this shard comes from another conversion"):
        open_checkpoint(folder)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_whole_pack_loads_beside_files_that_cannot_be_read(tmp_path, indexed):
    pack = packs.experts_only(128)
    pack.shards = pack.shards if indexed else ["model.safetensors"]
    shard = pack.write(tmp_path) / pack.shards[0]
    if not indexed:
        (tmp_path / INDEX_NAME).unlink()
    (tmp_path / "pointer.safetensors").write_bytes(POINTER)
    (tmp_path / "cut.safetensors").write_bytes(shard.read_bytes()[:-1])
    (tmp_path / "link.safetensors").symlink_to("nowhere")
    assert error(pack, tmp_path) < LIMITS["cpu"]
    notes = " ".join(open_checkpoint(tmp_path).layout.notes)
    assert "cut.safetensors: the file is truncated" in notes and "a Git LFS pointer" in notes


@pytest.mark.parametrize("indexed", [True, False])
def test_files_of_other_tensors_are_no_part_of_a_pack(tmp_path, indexed):
    pack = packs.experts_only(128)
    pack.shards = pack.shards if indexed else ["model.safetensors"]
    pack.write(tmp_path)
    if not indexed:
        (tmp_path / INDEX_NAME).unlink()
    before = set(TensorFolder(tmp_path).names)
    others = {"cal_trace": "input_ids", "adapter_model": "base_model.model.lm_head.lora_A.weight"}
    parts = {"head": "lm_head.weight", "more": "model.sinks", "tower": "visual.norm.weight"}
    for file, name in (others | parts).items():
        save_file({name: torch.ones(2)}, tmp_path / f"{file}.safetensors")
    tensors = TensorFolder(tmp_path, unlisted=True)
    assert set(tensors.names) == before | set(parts.values())
    assert all(f"{file}.safetensors" in " ".join(tensors.skipped) for file in others)


@pytest.mark.parametrize(
    ("start", "size", "cause"),
    [
        (POINTER, len(POINTER), "is a Git LFS pointer"),
        ((10**8 + 8).to_bytes(8, "little"), 2 * 10**8, "the header takes 100,000,008 bytes"),
        (b"<!DOCTYPE html>", 15, "this is not a safetensors file."),
    ],
)
def test_a_file_with_no_readable_header_is_told_its_own_cause(
    tmp_path, refused, start, size, cause
):
    (shard := tmp_path / "model.safetensors").write_bytes(start)
    os.truncate(shard, size)
    with refused(shard, cause):
        TensorFolder(tmp_path)


def test_four_bit_rows_of_an_odd_length_do_not_shift_the_next_tensor(tmp_path, refused):
    header = json.dumps(
        {
            "odd": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]},
            "next": {"dtype": "U8", "shape": [1], "data_offsets": [3, 4]},
        }
    ).encode()
    shard = tmp_path / "model.safetensors"
    shard.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with refused(shard, "'odd' has rows of an odd length"):
        TensorFolder(tmp_path)


def test_opening_takes_time_in_proportion_to_the_shards(tmp_path):
    def seconds(count):
        (folder := tmp_path / str(count)).mkdir()
        for at in range(count):
            header = json.dumps(
                {f"m.{at}.w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}
            )
            data = len(header).to_bytes(8, "little") + header.encode() + b"x"
            (folder / f"{at}.safetensors").write_bytes(data)
        index = {"weight_map": {f"m.{at}.w": f"{at}.safetensors" for at in range(0, count, 2)}}
        (folder / INDEX_NAME).write_text(json.dumps(index))
        start = time.thread_time()
        assert len(TensorFolder(folder, unlisted=True).shards) == count
        return time.thread_time() - start

    assert seconds(5000) < 25 * seconds(500)
