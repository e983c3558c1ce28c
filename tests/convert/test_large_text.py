"""Text that is far larger than the tokens that are wanted of it."""

import json
import os
import random
import subprocess
import sys
import threading
import tracemalloc

import pyarrow
import pytest
import torch
from pyarrow import parquet

from sglang_laguna.convert.data import files, tokens
from sglang_laguna.convert.data.passages import passages, plain_passages
from sglang_laguna.convert.data.text import drawn, read_documents
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError

MB = 1 << 20
POOLS = []  # a pool must outlive its buffers
NAMES = [
    *("a.txt", "a.jsonl", "a.json", "a.parquet"),
    *("a.txt.gz", "a.json.gz", "a.jsonl.bz2", "A.JSONL.ZST"),
]
EVERY_FORMAT = [
    *(f"a.{kind}{end}" for kind in ("txt", "jsonl", "json") for end in ("", ".gz", ".bz2", ".zst")),
    "a.parquet",
]


def write(path, texts):
    """Each text is one passage or record. A JSON array and a row group are as long as the file."""
    name = path.name.lower()
    if name.endswith("parquet"):
        parquet.write_table(pyarrow.table({"text": texts}), path, use_dictionary=False)
        return path
    records = [json.dumps({"text": text}) for text in texts]
    data = "".join(texts) if ".txt" in name else "\n".join(records)
    if ".json" in name and ".jsonl" not in name:
        data = f"[{','.join(records)}]"
    path.write_bytes(compressed(data.encode(), name))
    return path


def compressed(data, name):
    codec = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}.get(name.rpartition(".")[2])
    with pyarrow.output_stream(sink := pyarrow.BufferOutputStream(), compression=codec) as stream:
        stream.write(data)
    return sink.getvalue().to_pybytes()


def numbered(count):
    return [f"{number:08} {'words of text ' * 100}end\n" for number in range(count)]


def peak_bytes(work):
    """Of Python's memory and of Arrow's."""
    usual = pyarrow.default_memory_pool()
    POOLS.append(pool := pyarrow.proxy_memory_pool(usual))
    pyarrow.set_memory_pool(pool)
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pyarrow.set_memory_pool(usual)


@pytest.mark.parametrize("name", NAMES)
def test_documents_are_drawn_as_from_a_list_of_them_all(tmp_path, name):
    texts = numbered(300)
    documents = read_documents(write(tmp_path / name, texts))
    if ".txt" in name:
        texts[-1] = texts[-1].rstrip()
    # The order that every release has drawn, here over several passes.
    assert list(drawn(documents, 50_000)) == random.Random(0).sample(texts, len(texts))


@pytest.mark.parametrize("name", NAMES[:6])
def test_memory_follows_the_text_that_is_wanted(tmp_path, name):
    path = write(tmp_path / name, numbered(20_000))  # 28 MB
    assert peak_bytes(lambda: next(drawn(read_documents(path), 100_000))) < 7 * MB


def write_repeats(path, texts, times):
    """As `write`, with `texts` that many times over. Compressed streams may be joined."""
    name = path.name.lower()
    if name.endswith("parquet"):
        table = pyarrow.concat_tables([pyarrow.table({"text": texts})] * times)
        parquet.write_table(table, path, len(table), use_dictionary=False, compression="none")
        return path
    records = [json.dumps({"text": text}) for text in texts]
    pieces = "", "".join(texts) if ".txt" in name else "\n".join([*records, ""]), ""
    if ".json" in name and ".jsonl" not in name:
        pieces = "[", ",".join([*records, ""]), f"{records[0]}]"
    first, middle, last = (compressed(piece.encode(), name) for piece in pieces)
    with path.open("wb") as file:
        file.writelines([first, *[middle] * times, last])
    return path


def calibration_peak(source, text, out):
    """In bytes, of the whole process."""
    options = "--stage", "calibrate", "--tokens", "4096", "--calibration", text
    main = "from sglang_laguna.cli.main import main; main()"
    command = [sys.executable, "-c", main, "convert", source, out, *options]
    child = subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = status
    assert status == 0
    text.unlink()
    return usage.ru_maxrss << 10


@pytest.mark.thorough
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_calibrating_on_2_gb_takes_under_300_mb_more(sources, tmp_path, name):
    small, large = (
        calibration_peak(
            sources("bf16"), write_repeats(tmp_path / name, numbered(500), n), tmp_path / str(n)
        )
        for n in (1, 2850)
    )
    print(f"MEMORY {name}: {small / 1e6:.0f} MB, and {(large - small) / 1e6:+.0f} MB")
    assert large - small < 300e6


def test_only_the_columns_that_are_used_are_read(tmp_path):
    images = [os.urandom(MB) for _ in range(30)]
    table = pyarrow.table({"image": images, "text": numbered(30), "input": images})
    parquet.write_table(table, path := tmp_path / "a.parquet")
    assert peak_bytes(lambda: list(read_documents(path))) < MB
    assert list(read_documents(path)) == numbered(30)


def test_passages_do_not_depend_on_where_the_file_is_cut_into_pieces():
    rng = random.Random(0)
    for _ in range(300):
        parts = ["\n", " ", "\t\n \n", "word", *("x" * n for n in (1995, 1999, 2000)), " " * 2000]
        text = "".join(rng.choices(parts, k=rng.randrange(30)))
        step = rng.choice([97, 1000, 2001, 5000])
        pieces = (text[at : at + step] for at in range(0, len(text), step))
        lines = filter(None, map(str.rstrip, text.split("\n")))
        assert list(plain_passages(pieces, "")) == passages("\n".join(lines))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_record_past_the_limit_is_refused(tmp_path, name, monkeypatch):
    monkeypatch.setattr(files, "MOST_RECORD_CHARACTERS", MB)
    with pytest.raises(LagunaError, match="line 1: a record has over"):
        read_documents(write(tmp_path / name, ["x" * 2 * MB]))


@pytest.mark.parametrize("piece", range(1, 40, 3))
def test_records_do_not_depend_on_where_the_file_is_cut_into_pieces(tmp_path, piece, monkeypatch):
    records = [{"text": "a \U0001f642" * n, "n": [-1.5e-7, float("-inf"), None]} for n in range(9)]
    (path := tmp_path / "a.json").write_text(json.dumps(records, indent=piece % 2 or None))
    monkeypatch.setattr(files, "_PIECE", piece)
    assert [record for record, _ in files.records(path, path)] == records


def test_numbers_in_an_array_are_read_as_in_json_lines(tmp_path):
    tools = [{"default": 0.1, "most": 2**70}]
    record = {"messages": [{"role": "user", "content": "hi"}], "tools": tools}
    (path := tmp_path / "a.json").write_text(json.dumps([record]))
    (chat,) = read_documents(path)
    assert json.dumps(chat.tools) == json.dumps(tools)


def test_a_pipe_is_read_like_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "63")
    threading.Thread(target=pipe.write_text, args=['{"text": "a"}\n{"text": "b"}']).start()
    assert sorted(drawn(read_documents(pipe), 1)) == ["a", "b"]


def test_a_file_that_shrinks_between_the_passes_is_refused(tmp_path):
    documents = read_documents(path := write(tmp_path / "a.jsonl", numbered(9)))
    write(path, numbered(2))
    with pytest.raises(LagunaError, match="has changed"):
        list(drawn(documents, 1))


def test_a_count_far_past_the_text_is_refused_before_any_is_tokenized(sources, monkeypatch):
    source = Source(sources())
    assert len(torch.cat(tokens.token_rows(source, ["short"], 262144))) == len("short") + 1
    monkeypatch.delattr(tokens, "load_tokenizer")
    with pytest.raises(LagunaError, match="--tokens is 10,000,000, but the text has only 5 "):
        tokens.token_rows(source, ["short"], 10**7)
    with pytest.raises(LagunaError, match=r"--tokens .* at most 16,777,216"):
        tokens.token_rows(source, ["long" * 10**7], 10**8)
