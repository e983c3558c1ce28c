"""Damaged input to the parsers that are ours gets a result or a refusal, soon and in little memory.

`tests/checkpoint/` does the same for headers, descriptions and tier maps.
"""

import gzip
import json
import random
import time
import tracemalloc
from contextlib import suppress

import pytest

from sglang_laguna.convert.data.text import drawn, read_documents
from sglang_laguna.convert.settings import PlanOptions
from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.fit.launch_line import LaunchLine
from sglang_laguna.storage.checksum_lists import foreign_records

MOST_SECONDS, MOST_BYTES = 2, 50 << 20
PIECES = [*'[]{}",:\\-\n\r\0 ', "null", "1e999", "9" * 5000, "[" * 5000, "\\ud83d", "\ufeff", "²"]
VALUES = [None, True, 0, 1.5, "", "x", "[", [], [[]], [None], [{}], {}, {"role": 1}, "\ud83d"]
CALL = {"function": {"name": "f", "arguments": "{}"}}
RECORDS = [
    {"text": "Some words."},
    {"messages": [{"role": "user", "content": [{"text": "a"}]}], "system": "s", "tools": "[]"},
    {"messages": [{"role": "assistant", "tool_calls": [CALL]}]},
    {"conversations": [{"from": "human", "value": "a"}], "system": "s"},
    {"instruction": "a", "input": "b", "output": "c"},
    {"prompt": [{"role": "user", "content": "a"}], "completion": [{"role": "tool", "content": ""}]},
]
DIGEST = "0a" * 32
LISTING = {"files": [{"path": "a", "sha256": DIGEST}], "checksums": {"b": DIGEST}}


@pytest.fixture(params=[200, pytest.param(5000, marks=pytest.mark.thorough)])
def fuzz(request):
    """Calls `parse` with a generator of random numbers, many times."""

    def run(parse):
        accepted = 0
        tracemalloc.start()
        try:
            for seed in range(request.param):
                began = time.process_time()
                with suppress(LagunaError):
                    parse(random.Random(seed))
                    accepted += 1
                assert time.process_time() - began < MOST_SECONDS, seed
                assert tracemalloc.get_traced_memory()[1] < MOST_BYTES, seed
        finally:
            tracemalloc.stop()
        assert accepted > 0

    return run


def damaged(text, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *PIECES]) + text[at + rng.choice([0, 0, 1, 9]) :]
    return text


def with_another_value(value, rng):
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.15:
        return rng.choice(VALUES)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = with_another_value(copy[key], rng)
    return copy


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt", "a.jsonl.gz"])
def test_calibration_text(fuzz, tmp_path, name):
    def parse(rng):
        records = with_another_value(RECORDS, rng) if rng.random() < 0.6 else RECORDS
        is_lines = name != "a.json" and isinstance(records, list)
        text = "\n".join(map(json.dumps, records)) if is_lines else json.dumps(records)
        data = (damaged(text, rng) if records is RECORDS else text).encode()
        if name.endswith(".gz"):
            data = gzip.compress(data)[: rng.choice([None, None, rng.randrange(200)])]
        (path := tmp_path / name).write_bytes(data)
        assert list(drawn(read_documents(path, say=str), 100))

    fuzz(parse)


def test_lists_of_checksums(fuzz, tmp_path):
    def parse(rng):
        lines = f"{DIGEST}  a\nSHA256 (b) = {DIGEST}\n"
        (tmp_path / "SHA256SUMS").write_text(damaged(lines, rng))
        listing = json.dumps(with_another_value(LISTING, rng))
        (tmp_path / "checksums.json").write_text(rng.choice([listing, damaged(listing, rng)]))
        records = foreign_records(tmp_path, {})
        assert all(len(digest) == 64 for it in records for digest in it.digests.values())

    fuzz(parse)


@pytest.mark.parametrize(("option", "text"), [("rates", "2.5,3,4"), ("hot_layers", "1,1-2")])
def test_lists_of_rates_and_layers(fuzz, option, text):
    fuzz(lambda rng: PlanOptions(**{option: damaged(text, rng)}).resolve(MODEL.spec))


@pytest.mark.thorough
@pytest.mark.parametrize("fuzz", [200], indirect=True)  # each line builds SGLang's whole parser
def test_launch_lines(fuzz):
    line = "sglang serve --model m --trust-remote-code --tp 2 --cpu-offload-gb 8 --ep-size 2"
    assert LaunchLine.of(line.split(), {}).offload_gib == 8  # and SGLang is imported, untimed
    pieces = ["=", "=1", " --", " -h", " --help", " --context-length 1e999", " --config x", " -1"]

    def parse(rng):
        at = rng.choice([it for it, letter in enumerate(line + " ") if letter == " "])
        text = line[:at] + rng.choice(pieces) + line[at:]
        LaunchLine.of(rng.choice([text, damaged(line, rng)]).split(), {})

    fuzz(parse)
