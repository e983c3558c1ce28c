"""Calibration and evaluation text: from a file or exllamav3's corpus to documents."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sglang_laguna.convert.data.records import Document, document_of, unix_lines
from sglang_laguna.errors import LagunaError

# Short passages let even a small token count draw on many parts of the text.
_PASSAGE = re.compile(r".{1,2000}(?:\n|\Z)|.{2000}", re.DOTALL)
_HELD_OUT_SHARE = 0.1
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*\{?|\{)\s*"')
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
_MAX_UNPACKED_BYTES = 1 << 30  # a thousand times what the default token count takes


def read_documents(path: Path, say: Callable[[str], object] = print) -> list[Document]:
    """Read Parquet, or plain text, JSON Lines or a JSON array, any of which may be gzipped."""
    name = path.name.lower().removesuffix(".gz")
    found: list[Document | None] = []
    if name.endswith(".parquet"):
        found += (document_of(row, f"{path}, row {n}") for n, row in enumerate(_parquet(path), 1))
    else:
        text = _decode(path)
        if name.endswith(_JSON_SUFFIXES) or _JSON_START.match(text):
            found += (document_of(record, f"{path}, line {n}") for n, record in _json(text, path))
        else:
            found += _passages("\n".join(filter(None, map(str.rstrip, text.split("\n")))))
    documents = [document for document in found if document is not None]
    if not documents:
        raise LagunaError(f"{path} holds no text")
    if empty := len(found) - len(documents):
        say(f"Skipped {empty} empty of the {len(found)} records in {path}.")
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


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:
            size = 0
            for batch in parquet.ParquetFile(file).iter_batches(batch_size=256):
                _check_unpacked(path, size := size + batch.nbytes)
                yield from batch.to_pylist()
    except (OSError, ArrowException, UnicodeDecodeError, OverflowError) as error:
        raise _unreadable(path, error) from error


def _read(path: Path) -> bytes:
    try:
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        with gzip.open(path) as file:
            data = file.read(_MAX_UNPACKED_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from error
    _check_unpacked(path, len(data))
    return data


def _unreadable(path: Path, error: Exception) -> LagunaError:
    return LagunaError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")


def _check_unpacked(path: Path, size: int) -> None:
    if size > _MAX_UNPACKED_BYTES:
        raise LagunaError(f"{path} unpacks to more than 1 GiB; a sample of a few MB is enough")


def _decode(path: Path) -> str:
    data = _read(path)
    encoding = json.detect_encoding(data)
    remedy = "save it as uncompressed UTF-8 text, or name it .gz or .parquet if it is either"
    try:
        text = unix_lines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = unix_lines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise LagunaError(f"{path}, line {line}: not valid {encoding.upper()}; {remedy}") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise LagunaError(f"{path}, line {line}: a zero byte; {remedy}")
    return text.lstrip("\ufeff")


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
