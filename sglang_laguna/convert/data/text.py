"""Calibration and evaluation text: from a file or exllamav3's corpus to documents."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sglang_laguna.errors import LagunaError

# Short passages let even a small token count draw on many parts of the text.
_PASSAGE = re.compile(r".{1,2000}(?:\n|\Z)|.{2000}", re.DOTALL)
_HELD_OUT_SHARE = 0.1
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*\{?|\{)\s*"')
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
_ROLES = ("system", "developer", "user", "assistant", "tool")
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    origin: str  # the file and line, for a template's error


Document = str | Chat


def read_documents(path: Path) -> list[Document]:
    """Read plain text, JSON Lines or a JSON array."""
    text = _decode(path)
    documents: list[Document] = []
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        records = (_document(record, f"{path}, line {line}") for line, record in _json(text, path))
        documents += filter(None, records)
    else:
        documents += _passages("\n".join(filter(None, map(str.rstrip, text.split("\n")))))
    if not documents:
        raise LagunaError(f"{path} holds no text")
    return documents


def default_documents(*, held_out: bool) -> list[Document]:
    """exllamav3's corpus. The end of each of its files is kept back for evaluation."""
    package = find_spec("exllamav3")  # importing it would compile its extension
    folders = package.submodule_search_locations if package else None
    pattern = "conversion/standard_cal_data/*.utf8"
    files = sorted(path for folder in folders or () for path in Path(folder).glob(pattern))
    if not files:
        raise LagunaError(
            "the default text comes with exllamav3, which is not installed: install this "
            f"package's `convert` extra, or pass {'--text' if held_out else '--calibration'} FILE"
        )
    documents: list[Document] = []
    for path in files:
        passages = _passages(_decode(path))
        split = round(len(passages) * (1 - _HELD_OUT_SHARE))
        documents += passages[split:] if held_out else passages[:split]
    return documents


def _passages(text: str) -> list[str]:
    return [passage for passage in _PASSAGE.findall(text) if passage.strip()]


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LagunaError(f"cannot read {path}: {error.strerror}") from error
    encoding = next((name for mark, name in _ENCODINGS if data.startswith(mark)), "utf-8")
    try:
        text = _unix_lines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _unix_lines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise LagunaError(
            f"{path}, line {line}: not valid {encoding.upper()}; save it as uncompressed UTF-8 text"
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise LagunaError(f"{path}, line {line}: a zero byte; save it as uncompressed UTF-8 text")
    return text.lstrip("\ufeff")


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


def _json(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each record of a JSON array, or of values that follow one another, with its line."""
    decoder = json.JSONDecoder()
    position, line = 0, 1

    def advance(end: int) -> None:
        nonlocal position, line
        end = _SPACE.match(text, end).end()  # type: ignore[union-attr]
        position, line = end, line + text.count("\n", position, end)

    def take(mark: str) -> bool:
        if found := text.startswith(mark, position):
            advance(position + 1)
        return found

    advance(0)
    in_array = take("[")
    while position < len(text):
        if in_array and take("]"):
            in_array = False
            continue
        try:
            record, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large or too deeply nested").removesuffix(" at")
            if (found := getattr(error, "lineno", line)) != line:
                cause += f", on line {found}"
            raise LagunaError(f"{path}, line {line}: not valid JSON ({cause})") from error
        yield line, record
        advance(end)
        take(",")
    if in_array:
        raise LagunaError(f"{path}, line {line}: the JSON array is not closed")


def _document(record: Any, origin: str) -> Document:
    if isinstance(record, dict):
        if record.get("messages") is not None:
            return _chat(record, origin)
        if "text" not in record:
            fields = ", ".join(map(repr, record)) or "no fields"
            raise LagunaError(f"{origin}: a record needs 'text' or 'messages', but has {fields}")
        record = record["text"]
    if not isinstance(record, str):
        raise LagunaError(f"{origin}: the text must be a string, not {json.dumps(record)[:40]}")
    return _clean(record, origin) if record.strip() else ""


def _chat(record: dict[str, Any], origin: str) -> Chat:
    messages = record["messages"]
    if not isinstance(messages, list) or not messages:
        raise LagunaError(f"{origin}: 'messages' must be a list of at least one message")
    cleaned = []
    for number, message in enumerate(messages, 1):
        where = f"{origin}, message {number}"
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise LagunaError(f"{where}: a message needs a 'role' and a 'content'")
        role, content = message["role"].strip().lower(), message.get("content")
        if role not in _ROLES:  # templates skip such a message without a word
            raise LagunaError(f"{where}: the role {role!r} is not one of {', '.join(_ROLES)}")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list):
            parts = [part.get("text") if isinstance(part, dict) else part for part in content]
            content = "".join(parts) if all(isinstance(p, str) for p in parts) else None  # type: ignore[arg-type]
        if not isinstance(content, str):
            raise LagunaError(f"{where}: 'content' must be text, or a list of text parts")
        cleaned.append({**message, "role": role, "content": _clean(content, where)})
    return Chat(cleaned, record.get("tools"), origin)


def _clean(text: str, origin: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        escape = ascii(text[error.start]).strip("'")
        raise LagunaError(f"{origin}: {escape} is half of a surrogate pair") from error
    return _unix_lines(text)
