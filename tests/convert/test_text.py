import gzip
import json
import sys

import pytest

from sglang_laguna.convert.data.text import default_documents, read_documents
from sglang_laguna.convert.data.tokens import token_rows
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError

LINES = ["Plain text.", "  Привет, 世界 🙂\u2028नमस्ते", "[1] last"]
PLAIN = "\n".join(LINES)
RECORDS = [{"text": line} for line in LINES]
JSON_LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
SAVES = {
    "as is": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: (text + "\n").replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n{text}\n".replace("\n", "\n \n\n").encode(),
    "trailing spaces": lambda text: text.replace("\n", " \t\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture
def read(tmp_path):
    def read(data, name="data.jsonl"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_documents(tmp_path / name)

    return read


@pytest.mark.parametrize("save", SAVES)
def test_plain_text_reads_the_same_however_it_was_saved(read, save):
    assert read(SAVES[save](PLAIN), "data.txt") == [PLAIN]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", ["data.jsonl", "DATA.JSON", "data.txt"])
@pytest.mark.parametrize(
    "content",
    [JSON_LINES, json.dumps(RECORDS), json.dumps(RECORDS, indent=2), JSON_LINES + '\n{"text": ""}'],
    ids=["lines", "array", "indented", "empty record"],
)
def test_json_reads_the_same_however_it_was_saved(read, content, name, save):
    assert read(SAVES[save](content), name) == LINES


def test_an_array_of_strings_is_read(read):
    assert read(json.dumps(LINES), "data.txt") == LINES


def test_long_plain_text_is_cut_without_loss(read):
    text = "a line\n" * 700 + "x" * 5000
    passages = read(text, "long.txt")
    assert "".join(passages) == text
    assert max(map(len, passages)) <= 2001


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (JSON_LINES + '\n\n{"text": "cut', "line 5: not valid JSON"),
        (JSON_LINES + "\n{'text': 'python'}", "line 4: not valid JSON"),
        (JSON_LINES + '\n{"prompt": "p"}', "line 4: .* but has 'prompt'"),
        ('[\n{"text": "a"},\n{"text": 7}\n]', "line 3: the text must be a string, not 7"),
        ('[{"text": "a"},\n', "line 2: the JSON array is not closed"),
        ('{"messages": "hello"}', "line 1: 'messages' must be a list"),
        ('\n{"messages": [{"from": "human"}]}', "line 2, message 1: .* 'role'"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', "line 1, message 1: the role 'gpt'"),
        ('{"text": "\\ud83d"}', "line 1: .* surrogate"),
        ('{"text": "a"}\n{"text": "café"}'.encode("cp1252"), "line 2: not valid UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "line 1: a zero byte"),
        (gzip.compress(b"text", mtime=0), "uncompressed UTF-8"),
        ("[" * 100_000, "line 1: not valid JSON"),
        (" \n", "holds no text"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(read, data, message):
    with pytest.raises(LagunaError, match=message):
        read(data)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(LagunaError, match=r"absent\.txt: No such file"):
        read_documents(tmp_path / "absent.txt")


def test_chats_go_through_the_models_template(read, sources):
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    messages = [{"role": "User ", "content": parts}, {"role": "assistant", "content": "yes"}]
    source = Source(sources())
    (chat,) = token_rows(source, read(json.dumps({"messages": messages})), 100)
    (plain,) = token_rows(source, ["user: hi\nassistant: yes\n"], 100)
    assert chat.tolist() == plain.tolist()


def test_the_default_corpus_keeps_evaluation_text_apart(tmp_path, monkeypatch):
    folder = tmp_path / "exllamav3" / "conversion" / "standard_cal_data"
    folder.mkdir(parents=True)
    (tmp_path / "exllamav3" / "__init__.py").write_text("raise ImportError('would compile')")
    for name in "ab":
        (folder / f"{name}.utf8").write_text("".join(f"{name}{n:1500}\n" for n in range(20)))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "exllamav3", raising=False)
    calibration, held_out = default_documents(held_out=False), default_documents(held_out=True)
    assert (len(calibration), len(held_out)) == (36, 4)
    assert not set(calibration) & set(held_out)
