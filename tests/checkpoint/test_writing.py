"""Each writer's digest is that of the file which it meant to write."""

import hashlib

import torch
from safetensors.torch import save_file

from sglang_laguna.storage import files

TENSORS = {
    "wide": torch.arange(6.0).view(2, 3).T,
    "codes": torch.arange(5).to(torch.float8_e4m3fn),
    "empty": torch.ones(0, 4),
    "scalar": torch.tensor(2.5).bfloat16(),
    "lone": torch.arange(8).short()[::8],
    "flags": torch.tensor([True, False]),
}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_writer_returns_its_files_digest(tmp_path):
    tensors, text, copy = (tmp_path / name for name in "abc")
    assert files.save_tensors(tensors, TENSORS, {"a": "é", "b": "2"}) == sha256(tensors)
    assert files.write_json(text, {"é": 1}) == sha256(text)
    assert files.copy_file(tensors, copy) == sha256(copy) == sha256(tensors)


def test_a_hole_made_while_writing_is_not_in_the_digest(tmp_path, monkeypatch):
    def save_with_a_hole(tensors, path, metadata):
        save_file(tensors, path, metadata)
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))

    meant = files.save_tensors(tmp_path / "whole", TENSORS)
    monkeypatch.setattr(files, "save_file", save_with_a_hole)
    assert files.save_tensors(tmp_path / "holed", TENSORS) == meant != sha256(tmp_path / "holed")


def test_the_digest_of_tensors_follows_all_but_their_order():
    wide = TENSORS["wide"]
    changes = [{}, {"wide": wide + 1}, {"wide": wide.flatten()}, {"wide": wide.view(torch.int32)}]
    assert len({files.tensors_digest(TENSORS | change) for change in changes}) == len(changes)
    assert files.tensors_digest(dict(reversed(TENSORS.items()))) == files.tensors_digest(TENSORS)
