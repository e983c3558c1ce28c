"""Each field of each description takes each hostile value, within caps on time and memory."""

import json
import re
import resource
import shutil
import time
from contextlib import suppress

import pytest

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.render import render
from sglang_laguna.reports.summary import summarize
from sglang_laguna.storage.checksums import CHECKSUMS_NAME, file_digest
from sglang_laguna.storage.hashes import compare_hashes
from tests.checkpoint.packs import GOLDEN
from tests.models import recipes, writers

pytestmark = pytest.mark.thorough

VALUES = [None, True, -1, 0, 2**30, 2**70, 0.5, float("nan"), "", "x\n\ud800", [], [[]], {"0": {}}]
MOST_SECONDS, MOST_GROWTH_KB = 2, 500_000


def places(node, path=""):
    """Of the entries whose names differ only in their numbers, the first."""
    seen = set()
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        if (kind := re.sub(r"[0-9]+", "", str(key))) not in seen and len(seen) < 80:
            seen.add(kind)
            yield node, key, f"{path}.{key}"
            if isinstance(node[key], dict | list):
                yield from places(node[key], f"{path}.{key}")


def peak_kb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def faults(path, read):
    clean = path.read_bytes()
    document = json.loads(clean)
    for node, key, name in places(document):
        original = node[key]
        for value in VALUES:
            node[key] = value
            path.write_text(json.dumps(document))
            start, peak = time.process_time(), peak_kb()
            try:
                read()
            except Exception as error:
                if not isinstance(error, LagunaError) or "\n" in str(error):
                    yield f"{path.name}{name} = {value!r}: {error!r}"
            if time.process_time() - start > MOST_SECONDS or peak_kb() - peak > MOST_GROWTH_KB:
                yield f"{path.name}{name} = {value!r}: too costly"
        node[key] = original
    path.write_bytes(clean)


def inspected(folder):
    return render(summarize(open_checkpoint(folder)))


@pytest.mark.parametrize("name", ["format-1", "format-2/finished"])
def test_a_released_checkpoints_files(name, tmp_path):
    folder = shutil.copytree(GOLDEN / name, tmp_path / "model")
    inspected(folder)
    found = []
    for pattern in (CHECKSUMS_NAME, "config.json", "*.index.json", "tail/*.json"):
        for path in folder.glob(pattern):
            found += faults(path, lambda: inspected(folder))
        (folder / CHECKSUMS_NAME).unlink(missing_ok=True)
    assert not found, "\n".join(found)


@pytest.fixture
def shard(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(b"weights")
    return path


def test_other_tools_lists_of_hashes(shard):
    entry = {"path": shard.name, "sha256": file_digest(shard)}
    path, found = shard.with_name("checksums.json"), []
    for document in (
        {"files": {shard.name: entry}, "checksums": {shard.name: entry["sha256"]}},
        {"files": [entry], "quantized_shards": [entry]},
        {shard.name: entry["sha256"]},
    ):
        path.write_text(json.dumps(document))
        assert compare_hashes(shard.parent, [shard]).compared == {shard}
        found += faults(path, lambda: compare_hashes(shard.parent, [shard]))
    assert not found, "\n".join(found)


@pytest.mark.parametrize("size", [16_000_000, 60_000_000])
@pytest.mark.parametrize(
    ("start", "filler"),
    [("", "\n"), ("", "x\n"), ("0" * 64, " *"), ("SHA256 (", ") = "), ("\0", "\xff")],
    ids=["blank", "short lines", "one name", "brackets", "not text"],
)
def test_a_huge_list_of_hashes(shard, start, filler, size):
    data = (start + filler * (size // len(filler)))[:size].encode("latin-1")
    shard.with_name("SHA256SUMS").write_bytes(data)
    began, peak = time.process_time(), peak_kb()
    with suppress(LagunaError):
        assert not compare_hashes(shard.parent, [shard]).compared
    assert time.process_time() - began < MOST_SECONDS and peak_kb() - peak < MOST_GROWTH_KB


@pytest.mark.parametrize("family", recipes.RECIPES)
def test_a_familys_config(family, tmp_path):
    folder = writers.write_family(family, "stock", tmp_path)[0]

    def described():
        return open_checkpoint(folder, weights=False).expert_bytes()

    assert described()
    found = list(faults(folder / "config.json", described))
    assert not found, "\n".join(found)
