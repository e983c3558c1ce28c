"""A pack's files, saved otherwise or damaged, through `inspect`, `verify`, `fit` and the API."""

import json
import random
from collections import Counter

import pytest

from sglang_laguna import load_layer
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.preview import Preview
from sglang_laguna.errors import LagunaError
from sglang_laguna.fit.model import Model
from sglang_laguna.fit.others import rank_bytes
from sglang_laguna.reports.summary import summarize
from sglang_laguna.reports.verify import verify
from sglang_laguna.storage.checksums import CHECKSUMS_NAME, file_digest, write_checksums
from tests.checkpoint import packs

VALUES = [None, True, -1, 0, 3, 2**70, 0.5, float("nan"), "", "3", "../x", [], [None], {}, {"0": 1}]
DTYPES = {"U8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "I16": 2, "F16": 2, "F32": 4, "I64": 8, "C64": 8}


@pytest.fixture
def pack(tmp_path):
    pack = packs.Pack(256, hybrid_tr3_tail=packs.SLICED | {"tp": 2})
    pack.add_hot(2, "modelopt")
    for expert in range(packs.EXPERTS):
        pack.add_tail(expert, "mcg/3", [128] * 2)
    pack.trellis("lm_head", "mul1/3", 128, packs.HIDDEN)
    pack.write(tmp_path, tier_bitmap={"0": {"keep_nvfp4": [2], "k": [3] * packs.EXPERTS}})
    write_checksums(tmp_path, {it: file_digest(it) for it in tmp_path.glob("*.safetensors")})
    return tmp_path


def fitted(folder):
    """All of `fit` but SGLang's sizing of the cache."""
    model = Model.of(Preview(folder))
    rank = model.placement(2, 1)
    others = rank_bytes(model.others, model.spec, 2)
    return model.expert_bytes(rank), model.workspace_bytes(rank, 64), others


READERS = [
    lambda folder: summarize(open_checkpoint(folder)),
    lambda folder: list(verify(str(folder), device="cpu")),
    lambda folder: load_layer(folder, 0, "cpu").nbytes,
    fitted,
]


def test_descriptions_give_the_same_results_however_they_are_saved(pack):
    expected = [read(pack) for read in READERS]
    assert expected[0].layers[0].hot_experts == [2]
    clean = {path: path.read_text() for path in pack.glob("*.json")}
    for encoding, number in [("utf-8-sig", int), ("utf-16", float), ("utf-8", str)]:
        for path, text in clean.items():
            respelled = json.dumps(json.loads(text, parse_int=number), indent="\t", sort_keys=True)
            path.write_text(respelled, encoding, newline="\r\n")
        assert [read(pack) for read in READERS] == expected


def change_a_value(document, rng):
    node, key = document, rng.choice(list(document))
    while isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8:
        node = node[key]
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    node[key] = rng.choice(VALUES)
    return document


def change_a_tensor(header, rng):
    """The file stays valid, so that more than the safetensors package reads it."""
    name = rng.choice(sorted(header))
    if rng.random() < 0.4:
        parts = name.split(".")
        parts[rng.randrange(len(parts))] = rng.choice(["7", "rank9", "slice.0", "bias", "su", ""])
        header[".".join(parts)] = header.pop(name)
    else:
        entry, (dtype, size) = header[name], rng.choice(list(DTYPES.items()))
        start, end = entry["data_offsets"]
        count = (end - start) // size
        entry |= {"dtype": dtype, "shape": rng.choice([entry["shape"], [count], [1, 1, count]])}
    return header


def damaged(path, rng):
    data = path.read_bytes()
    if path.suffix == ".json":
        return json.dumps(change_a_value(json.loads(data), rng)).encode()
    end = 8 + int.from_bytes(data[:8], "little")
    change = rng.choice([change_a_value, change_a_tensor, change_a_tensor])
    header = json.dumps(change(json.loads(data[8:end]), rng)).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def test_fuzzed_files_are_read_or_refused_in_one_line(pack):
    (pack / CHECKSUMS_NAME).write_text('{"files": {"none": ""}}')  # else it would stop all damage
    rng, files, outcomes = random.Random(0), sorted(pack.iterdir()), Counter()
    for path in rng.choices(files, k=120):
        clean = path.read_bytes()
        path.write_bytes(damaged(path, rng))
        for read in READERS:
            try:
                read(pack)
                outcomes["read"] += 1
            except LagunaError as error:
                assert "\n" not in str(error)
                outcomes["refused"] += 1
        path.write_bytes(clean)
    assert min(outcomes["read"], outcomes["refused"]) > 50
