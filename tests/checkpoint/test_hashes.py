"""Recorded hashes are checked before any weight is used, once a host."""

import hashlib
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import save_file

from sglang_laguna import load_layer
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.reports.verify import verify
from sglang_laguna.storage import digests
from sglang_laguna.storage.checksums import file_digest, write_checksums
from tests.checkpoint import packs

VECTOR = "model.layers.0.mlp.experts.1.up_proj.rank0.suh"


def lines(form):
    return lambda sums: "".join(form.format(name=name, sum=it) for name, it in sums.items())


def bare(sums):
    return [{"name": name.split("/")[1], "sha256": it, "bytes": 1} for name, it in sums.items()]


LISTS = [
    ("laguna-checksums.json", lambda sums: {"algorithm": "sha256", "files": sums}),
    ("checksums.json", lambda sums: {"files": {n: {"sha256": it} for n, it in sums.items()}}),
    ("checksums.json", lambda sums: {"checksums": sums}),
    ("checksums.json", lambda sums: sums),
    ("checksums.json", lambda sums: [{"file": n, "sha256": it} for n, it in sums.items()]),
    ("exl3-manifest.json", lambda sums: {"quantized_shards": bare(sums), "retained_shards": []}),
    ("EXL3_MANIFEST.json", lambda s: {"files": [{"path": n, "sha256": s[n].upper()} for n in s]}),
    ("SHA256SUMS", lines("{sum}  ./{name}\n")),
    ("sha256sums.txt", lambda sums: lines("{sum} *{name}\r\n")(sums).encode("utf-16")),
    ("MANIFEST.sha256", lambda sums: lines("SHA256 ({name}) = {sum}\n")(sums).encode("utf-8-sig")),
    ("checksums.txt", lines("# made elsewhere\n{sum}  /data/pack/{name}\n")),
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return packs.selective().write(tmp_path_factory.mktemp("pack"))


@pytest.fixture
def pack(written, tmp_path):
    return shutil.copytree(written, tmp_path / "pack")


@pytest.fixture
def hashed(monkeypatch):
    """The files that have been read for their digests."""
    files = []
    monkeypatch.setattr(digests, "file_digest", lambda it: files.append(it) or file_digest(it))
    return files


def write_list(folder, name="laguna-checksums.json", form=LISTS[0][1], salt=b""):
    sums = {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes() + salt).hexdigest()
        for path in folder.rglob("*.safetensors")
    }
    content = json.dumps(form(sums)) if name.endswith(".json") else form(sums)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize(("name", "form"), LISTS, ids=[name for name, _ in LISTS])
def test_zeros_in_a_vector_are_refused_by_any_list(pack, refused, name, form):
    write_list(pack, name, form)
    shard = packs.zero(open_checkpoint(pack).tensors[VECTOR], 64, 64)
    for read in (lambda: open_checkpoint(pack), lambda: load_layer(pack, 0, "cpu")):
        with refused(shard, pack / name, "fetch the file again"):
            read()
    (check,) = (it for it in verify(str(pack), device="cpu") if it.subject == "checksums")
    assert not check.passed and f"{shard} differs, by {name}" == check.detail


def test_a_list_may_hold_one_digest_for_the_file_that_it_is_named_after(pack, refused):
    (pack / "retained-0.safetensors.sha256").write_text("0" * 64)
    with refused("retained-0.safetensors: its SHA-256 differs"):
        open_checkpoint(pack)


def test_a_tail_is_checked_wherever_it_lies(folder, monkeypatch, refused, hashed):
    write_checksums(folder, {path: file_digest(path) for path in folder.rglob("*.safetensors")})
    tail = (folder / "tail").rename(folder.with_name("elsewhere"))
    monkeypatch.setenv("LAGUNA_HYBRID_TAIL_DIR", str(tail))
    checkpoint = open_checkpoint(folder, layers=[1])
    assert {path.parent.name for path in hashed} == {"model", "layer-01"}
    stored = checkpoint.layout.find(2, checkpoint.tiers(2)[1][0])[0].matrices[0].tensors[1]
    with refused(packs.zero(stored)):
        open_checkpoint(folder)


def test_another_conversions_tail_is_held_against_its_own_list(
    folder, edit_tensors, monkeypatch, refused
):
    other = shutil.copytree(folder, folder.with_name("other"))
    with edit_tensors(changed := max(other.rglob("expert-*"))) as (tensors, _):
        tensors["down_proj.rank1.trellis"] ^= 1
    with (other / "tail/laguna-tr3-tier-map.json").open("a") as file:
        file.write("\n")
    for root in (folder, other):
        write_checksums(root, {it: file_digest(it) for it in root.rglob("*") if it.is_file()})
    monkeypatch.setenv("LAGUNA_HYBRID_TAIL_DIR", str(other / "tail"))
    open_checkpoint(folder)
    shutil.copy(max(folder.rglob("expert-*")), changed)
    with refused(changed, other / "laguna-checksums.json"):
        open_checkpoint(folder)


def test_a_file_is_read_once_by_ranks_that_start_together_and_again_if_it_changes(
    pack, hashed, refused
):
    write_list(pack)
    with ThreadPoolExecutor(3) as pool:
        checkpoint, *_ = pool.map(open_checkpoint, [pack] * 3)
    assert sorted(hashed) == checkpoint.layout.shards
    hashed.clear()
    before = (shard := checkpoint.tensors.path(VECTOR)).stat()
    packs.zero(checkpoint.tensors[VECTOR])
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    with refused(shard):
        open_checkpoint(pack)
    assert hashed == [shard]


def test_a_new_list_is_held_against_what_is_remembered(pack, refused):
    write_list(pack)
    open_checkpoint(pack)
    write_list(pack, salt=b"another revision")
    with refused("SHA-256 differs"):
        open_checkpoint(pack)


def test_verify_reads_every_file_again_and_the_server_learns_of_it(pack, monkeypatch, refused):
    write_list(pack)
    open_checkpoint(pack)
    monkeypatch.setattr(digests, "file_digest", lambda path: "what a failing disk gives")
    assert not any(check.passed for check in verify(str(pack), device="cpu"))
    with refused("SHA-256 differs"):
        open_checkpoint(pack)


def test_hashes_are_remembered_without_a_cache_and_not_in_the_folder(
    pack, tmp_path, monkeypatch, hashed
):
    monkeypatch.setattr(digests, "cache_folder", lambda: pack / "config.json/unwritable")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write_list(pack)
    files = sorted(pack.rglob("*"))
    for _ in range(2):
        open_checkpoint(pack)
    assert len(hashed) == 2 and sorted(pack.rglob("*")) == files
    (record,) = tmp_path.glob("sglang-laguna-*/*.json")
    record.write_text("{")
    open_checkpoint(pack)
    assert len(hashed) == 4
    record.parent.chmod(0o777)  # anyone could have written there
    open_checkpoint(pack)
    assert len(hashed) == 6


def test_edited_descriptions_added_files_and_the_sources_lists_stop_nothing(pack):
    write_checksums(pack, {it: file_digest(it) for it in pack.rglob("*") if it.is_file()})
    write_list(pack, "SHA256SUMS", lines("{sum}  {name}\n"), salt=b"the source")
    (pack / "checksums.json").write_text('{"files": 3}')
    (pack / "exl3_manifest.json").write_text("[1, 2]")
    (pack / "config.json").write_text((pack / "config.json").read_text() + "\n")
    save_file({"mtp.norm.weight": packs.rotation(128)[0]}, pack / "mtp.safetensors")
    assert "mtp.norm.weight" in open_checkpoint(pack).layout.other_names
