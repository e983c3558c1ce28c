import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.layouts.published.tail import (
    tail_path,
    write_tail_expert,
)
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.errors import LagunaError


@pytest.fixture(scope="module")
def expert(model):
    """A tail expert of both layers, and not the first of either."""
    first, second = (sorted(plan.tail)[1:] for plan in model.tier_map().layers.values())
    return max(set(first) & set(second))


@pytest.fixture
def path(folder, expert):
    return folder / f"tail/tr3/layer-01/expert-{expert:03d}.safetensors"


def test_we_write_the_published_layout(path, expert):
    with safe_open(path, "pt") as file:
        assert file.metadata() == {
            "format": "exl3-trellis",
            "bits": "3",
            "tp": "2",
            "layer": "1",
            "expert": str(expert),
            "mcg_multiplier": "0xcbac1fed",
            "hessian": "routed-real-activations",
        }
        assert set(file.keys()) == {
            f"{projection}_proj.rank{rank}.{field}"
            for projection in ("gate", "up", "down")
            for rank in (0, 1)
            for field in ("trellis", "suh", "svh", "mcg")
        }
        assert file.get_tensor("up_proj.rank1.mcg").item() & 0xFFFFFFFF == 0xCBAC1FED
    assert path.stat().st_mode == (path.parents[3] / "config.json").stat().st_mode
    assert tail_path(Path("t"), "custom", 40, 7) == Path("t/custom/layer-40/expert-007.safetensors")


def test_the_reader_agrees_with_the_safetensors_package(folder, path, expert):
    tail = open_checkpoint(folder).read_layer(1).tail[0]
    with safe_open(path, "pt") as file:
        for projection in ("gate", "up", "down"):
            stacked = getattr(tail, projection)[tail.ids.index(expert)]
            for field in ("trellis", "suh", "svh"):
                names = [f"{projection}_proj.rank{rank}.{field}" for rank in (0, 1)]
                stored = torch.stack([file.get_tensor(name) for name in names])
                assert torch.equal(getattr(stacked, field), stored)


def test_short_reads_are_continued(pristine, monkeypatch):
    checkpoint = open_checkpoint(pristine)
    expected = checkpoint.read_layer(1).tail[0]

    def read_a_little(descriptor, buffers, offset):
        count = 0
        for buffer in buffers:
            data = os.pread(descriptor, min(len(buffer), 1001 - count), offset + count)
            buffer[: len(data)] = data
            count += len(data)
        return count

    monkeypatch.setattr(os, "preadv", read_a_little)
    found = checkpoint.read_layer(1).tail[0]
    for name in ("gate", "up", "down"):
        ours, theirs = getattr(found, name).tensors, getattr(expected, name).tensors
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_extras_and_other_spellings_are_accepted(folder, path, edit_tensors):
    before = open_checkpoint(folder).read_layer(1).tail[0]
    with edit_tensors(path) as (tensors, metadata):
        metadata.update(hessian="uncalibrated", mcg_multiplier="0xCBAC1FED", author="x")
        tensors["gate_proj.rank0.mcg"] = torch.tensor([0xCBAC1FED], dtype=torch.int64)
        tensors["proxy_error"] = torch.ones(3)
    checkpoint = open_checkpoint(folder)
    assert torch.equal(checkpoint.read_layer(1).tail[0].up.trellis, before.up.trellis)
    assert checkpoint.layout.uncalibrated == {1: 1, 2: 0}


DAMAGE = {
    "truncated or too long: its": lambda path: os.truncate(path, path.stat().st_size - 1),
    "end in the header": lambda path: os.truncate(path, 100),
    "its 0 bytes": lambda path: os.truncate(path, 0),
    "too long": lambda path: os.truncate(path, path.stat().st_size + 1),
    "the file is missing": Path.unlink,
    "Git LFS pointer": lambda path: path.write_text("version 1\noid sha256:0\nsize 1\n"),
    "of layer 2, not": lambda path: shutil.copy(
        path.parent.with_name("layer-02") / path.name, path
    ),
    "of layer 1, not": lambda path: shutil.copy(min(path.parent.iterdir()), path),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_is_refused_at_opening_and_at_reading(folder, path, refused, cause):
    checkpoint = open_checkpoint(folder)
    DAMAGE[cause](path)
    with refused(path, cause):
        open_checkpoint(folder)
    with refused(path, cause):
        checkpoint.read_layer(1)


SLICE = "up_proj.rank1"
LAYOUTS = [
    ({}, {"format": "exl2"}, "must be exl3-trellis"),
    ({}, {"mcg_multiplier": "0x83dcd12d"}, "only the mcg codebook"),
    ({}, {"bits": "2"}, "3, as in the tier map"),
    ({}, {"hessian": "identity"}, "hessian is 'identity'"),
    ({}, {"tp": "1"}, "beyond the metadata's 1 slices"),
    ({}, {"tp": "1000000000"}, "from 1 to 2"),
    ({f"{SLICE}.mcg": None}, {}, "3inst codebook"),
    ({f"{SLICE}.mcg": torch.tensor(7, dtype=torch.int32)}, {}, "unknown codebook, 0x7"),
    ({f"{SLICE}.mcg": torch.ones(2, dtype=torch.int32)}, {}, "must be one 32-bit"),
    ({f"{SLICE}.mul1": torch.tensor(1, dtype=torch.int32)}, {}, "mul1 codebook"),
    ({f"{SLICE}.bias": torch.ones(128)}, {}, "expert bias"),
    ({f"{SLICE}.svh": None}, {}, f"{SLICE}.svh is missing"),
    ({f"{SLICE}.suh": torch.ones(128).bfloat16()}, {}, "bfloat16 [128], but must be float16 [128]"),
    ({f"{SLICE}.trellis": torch.ones(8, 8, 32).short()}, {}, "must be int16 [8, 8, 48]"),
]


@pytest.mark.parametrize(("new", "fields", "cause"), LAYOUTS, ids=[case[2] for case in LAYOUTS])
def test_an_unknown_codebook_or_layout_is_refused_at_opening(
    folder, path, edit_tensors, refused, new, fields, cause
):
    with edit_tensors(path) as (tensors, metadata):
        metadata.update(fields)
        tensors.update(new)
        for name in [name for name, tensor in new.items() if tensor is None]:
            del tensors[name]
    with refused(path, cause):
        open_checkpoint(folder)


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_scale_that_is_not_finite_is_refused(folder, path, edit_tensors, refused, value):
    with edit_tensors(path) as (tensors, _):
        tensors["down_proj.rank1.svh"][5] = value
    checkpoint = open_checkpoint(folder)
    with refused(path, "down_proj.rank1.svh", "not finite"):
        checkpoint.read_layer(1, Placement(1, 2))
    with refused(path, "down_proj.rank1.svh", "not finite"):
        checkpoint.check_scales(1)


def test_a_file_from_another_conversion_is_refused(
    folder, path, map_path, edit_json, edit_tensors, refused
):
    with edit_json(map_path) as document:
        document["conversion_id"] = "new"
    for file in folder.rglob("expert-*"):
        with edit_tensors(file) as (_, metadata):
            metadata["conversion_id"] = "old" if file == path else "new"
    with refused(path, "another conversion"):
        open_checkpoint(folder)


def test_a_failed_write_leaves_the_old_file_and_no_other(path, model, expert, refused, monkeypatch):
    matrices = [stack[0] for stack in model.layer_weights(1).tail[0].matrices]
    before = {file: file.read_bytes() for file in path.parent.iterdir()}

    def fill_the_disk(tensors, partial, metadata):
        partial.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("sglang_laguna.storage.files.save_file", fill_the_disk)
    with refused(path, "No space left"):
        write_tail_expert(path, 1, expert, *matrices)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.fixture(scope="module")
def original(pristine, expert):
    data = tail_path(pristine / "tail", "TR3", 1, expert).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return data[:end], data[end:]


@pytest.fixture(scope="module")
def sound_or_refused(pristine, expert, tmp_path_factory):
    """Through the calls that a server makes."""
    folder = shutil.copytree(pristine, tmp_path_factory.mktemp("fuzz") / "model")
    path = tail_path(folder / "tail", "TR3", 1, expert)

    def check(data):
        path.write_bytes(data)
        with suppress(LagunaError):
            (tail,) = open_checkpoint(folder, layers=[1]).read_layer(1).tail
            for matrix in tail.matrices:
                assert matrix.trellis.shape == (6, 2, 8, 8, 48) and matrix.suh.isfinite().all()

    return check


SIZES = st.integers(-1, 2**70) | st.integers(0, 200)
VALUES = (
    st.none()
    | SIZES
    | st.floats()
    | st.text()
    | st.sampled_from(["I16", "U8", "F64", "F4", "1", "2", {}])
    | st.lists(SIZES | st.booleans() | st.text(max_size=1), max_size=4)
)


@settings(max_examples=250, deadline=None, derandomize=True)
@given(st.data(), VALUES)
def test_fuzzed_header_fields(original, sound_or_refused, data, value):
    head, body = original
    node = header = json.loads(head[8:])
    key = data.draw(st.sampled_from(sorted(header)) | st.just("__metadata__"))
    if data.draw(st.integers(0, 9)):
        node, key = header[key], data.draw(st.sampled_from(sorted(header[key])))
    node[key] = value
    text = json.dumps(header).encode()
    sound_or_refused(len(text).to_bytes(8, "little") + text + body)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 8) | st.integers(0, 2200), st.binary(min_size=1, max_size=3))
def test_fuzzed_header_bytes(original, sound_or_refused, start, patch):
    whole = b"".join(original)
    sound_or_refused(whole[:start] + patch + whole[start + len(patch) :])


@pytest.mark.parametrize("read", [lambda it: it.read_layer(1), lambda it: it.check_scales(1)])
def test_a_file_whose_second_half_is_zeros_is_refused(folder, path, refused, read):
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)
    with refused(path, "run of zeros"):
        read(open_checkpoint(folder))
