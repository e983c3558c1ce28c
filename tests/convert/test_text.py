import gzip
import json
import shutil
import time

import pyarrow.parquet
import pytest
import torch

from sglang_laguna.convert.data import tokens
from sglang_laguna.convert.data.text import read_documents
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
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-32": lambda text: text.encode("utf-32"),
}


@pytest.fixture
def read(tmp_path):
    def read(data, name="data.jsonl"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(read_documents(tmp_path / name))

    return read


@pytest.mark.parametrize("save", SAVES)
def test_plain_text_reads_the_same_however_it_was_saved(read, save):
    assert read(SAVES[save](PLAIN), "data.txt") == [PLAIN]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", ["data.jsonl", "DATA.JSON", "data.txt"])
@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES,
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        JSON_LINES + '\n{"text": ""}',
        json.dumps([record | {"score": float("nan")} for record in RECORDS])[:-1] + ",]",
    ],
    ids=["lines", "array", "indented array", "indented objects", "empty record", "sloppy array"],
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
        ('{"text": "a"}\0', "line 1: a zero byte"),
        (gzip.compress(b"text", mtime=0), "uncompressed UTF-8"),
        ("[" * 100_000, "line 1: not valid JSON"),
        ('[{"text": "a"},\n{"text": "\\ud83d"}]', "line 2: .* surrogate"),
        ('{\n"text": "\\ude00"\n}', "line 1: .* surrogate"),
        ('[{"text": "a"},\n{"text":\n"b",}]', "line 2: not valid JSON .* on line 3"),
        ('[{"text": "a"},\n{"text": "caf\xe9"}]'.encode("cp1252"), "line 2: not valid UTF-8"),
        ('[{"text": "a", "id": 1' + "0" * 9000 + "}]", "line 1: not valid JSON"),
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


ASKED = [{"role": "user", "content": "hi\n\nthere"}, {"role": "assistant", "content": "yes"}]
SHAPES = {
    "messages": {"messages": ASKED},
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "hi\n\nthere"},
            {"from": "gpt", "value": "yes"},
        ]
    },
    "Alpaca": {"instruction": "hi", "input": "there", "output": "yes"},
    "Alpaca without input": {"instruction": "hi\n\nthere", "input": "", "output": "yes"},
    "prompt and completion": {"prompt": ASKED[:1], "completion": ASKED[1:]},
}


def saved(records, name):
    if name.endswith("parquet"):
        sink = pyarrow.BufferOutputStream()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink)
        return sink.getvalue().to_pybytes()
    data = "\n".join(map(json.dumps, records)).encode()
    return gzip.compress(data) if name.endswith("gz") else data


@pytest.mark.parametrize("name", ["data.jsonl", "data.jsonl.gz", "data.parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_chat_reads_the_same_in_any_shape_and_container(read, shape, name):
    (chat,) = read(saved([SHAPES[shape]], name), name)
    assert chat.messages == ASKED


def test_a_plain_prompt_runs_on_into_its_completion(read):
    assert read('{"prompt": "1 + 1 =", "completion": " 2"}') == ["1 + 1 = 2"]


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_empty_records_are_skipped_and_counted(read, capsys, name):
    records = [{"text": text} for text in ("a", None, " ", "b")]
    assert read(saved(records, name), name) == ["a", "b"]
    assert "Skipped 2 empty of the 4 records" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["data.jsonl.gz", "data.parquet"])
def test_a_file_that_was_cut_short_is_named(read, name):
    with pytest.raises(LagunaError, match=f"cannot read .*{name}"):
        read(saved(RECORDS, name)[:-9], name)


def test_parquet_whose_text_is_not_utf8_is_named(read):
    with pytest.raises(LagunaError, match=r"cannot read .*data\.parquet"):
        read(saved(RECORDS, "data.parquet").replace(b"Plain", b"\xfflain"), "data.parquet")


def test_an_api_log_is_used_as_a_server_would(read, sources, tmp_path):
    template = (
        "{{ tools[0].function.name }}{% for m in messages %}"
        "{% if m.role in ('system', 'assistant') %}|{{ m.role }}:{{ m.content }}{% endif %}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    )
    folder = shutil.copytree(sources(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": "be brief"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    tools = json.dumps([{"type": "function", "function": {"name": "weather"}}])
    documents = read(json.dumps({"messages": messages, "tools": tools}))
    (chat,) = token_rows(Source(folder), documents, 100)
    (plain,) = token_rows(Source(folder), ["weather|system:be brief|assistant:Oslo"], 100)
    assert chat.tolist() == plain.tolist()


def test_a_huge_record_is_tokenized_only_as_far_as_is_wanted(sources, monkeypatch):
    source, text = Source(sources()), "many words " * 2_000_000
    tokenizer = tokens.load_tokenizer(source.folder)

    class Watched:
        eos_token_id = None

        def __call__(self, text, **options):
            assert len(text) < 100_000
            return tokenizer(text, **options)

    monkeypatch.setattr(tokens, "load_tokenizer", lambda folder: Watched())
    rows = token_rows(source, [text], 1000)
    assert torch.cat(rows).tolist() == tokenizer(text[:20_000])["input_ids"][:1000]


def test_a_long_run_of_carriage_returns_takes_no_time(read):
    start = time.process_time()
    assert read("a" + "\r" * 200_000 + "b", "data.txt") == ["a\nb"]
    assert time.process_time() - start < 2


def test_any_draw_from_the_calibration_text_is_recognised(read, sources):
    source = Source(sources())
    same, other = (["shared opening " * 10 + word * 900] for word in ("one ", "two "))
    record = {"prefixes": tokens.prefix_digests(token_rows(source, same, 600))}
    for count in (100, 600, 3000):
        assert tokens.is_calibration_text(record, token_rows(source, same, count))
    assert not tokens.is_calibration_text(record, token_rows(source, other, 3000))
