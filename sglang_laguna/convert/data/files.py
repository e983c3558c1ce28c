"""The records of a text file, one at a time, so that its size does not matter."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from sglang_laguna.convert.data.passages import MOST_RECORD_CHARACTERS, plain_passages, too_long
from sglang_laguna.convert.data.records import unix_lines, used_fields
from sglang_laguna.errors import LagunaError

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*\{?|\{)\s*"')
_SEVERAL_LINES_START = re.compile(r"\s*(\[|\{\s*\n)")
_MARK = "\ufeff"  # joined files keep their byte-order marks
_PIECE = 1 << 18  # characters or bytes
_ROWS_AT_ONCE = 32
_MOST_DEPTH = 100
_REMEDY = "save it as uncompressed UTF-8 text, or give it the suffix of its format"

Records = Iterator[tuple[Any, str]]  # each with where it stands


def records(path: Path, shown: Path) -> Records:
    """Of the file at `path`, which the user knows as `shown`."""
    name = Path(shown.name.lower())
    codec = _CODECS.get(name.suffix)
    suffix = Path(name.stem).suffix if codec else name.suffix
    try:
        if suffix == ".parquet":
            yield from _parquet(path, shown)
            return
        with _Text.open(path, shown, codec) as text:
            start = text.read(_PIECE)
        with _Text.open(path, shown, codec) as text:
            if suffix not in _JSON_SUFFIXES and not _JSON_START.match(start):
                pieces = iter(partial(text.read, _PIECE), "")
                yield from ((passage, "") for passage in plain_passages(pieces, str(shown)))
            elif _SEVERAL_LINES_START.match(start):
                yield from _json_values(text, "item" if start.lstrip()[0] == "[" else "")
            else:
                yield from _json_lines(text)
    except (OSError, pyarrow.ArrowException, UnicodeError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise LagunaError(f"cannot read {shown}: {cause}") from error


class _Text:
    """Decoded text that knows its line."""

    def __init__(self, stream: io.TextIOWrapper, shown: Path) -> None:
        self._stream, self.shown = stream, shown
        self.line = self._next_line = 1  # where the last piece began, and where the next will
        self._has_begun = False

    @classmethod
    @contextmanager
    def open(cls, path: Path, shown: Path, codec: str | None) -> Iterator[_Text]:
        with path.open("rb") as file:
            data = io.BufferedReader(pyarrow.CompressedInputStream(file, codec)) if codec else file
            yield cls(io.TextIOWrapper(data, json.detect_encoding(data.peek()[:4])), shown)

    @property
    def where(self) -> str:
        return f"{self.shown}, line {self.line}"

    def read(self, most: int) -> str:
        """Whole lines, since only then is it known on which of them decoding fails."""
        lines = []
        while most > 0 and (line := self.read_line(most)):
            lines.append(line)
            most -= len(line)
        return "".join(lines)

    def read_line(self, most: int) -> str:
        self.line = self._next_line
        try:
            line = self._stream.readline(most)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            self.line += unix_lines(before).count("\n")
            encoding = error.encoding.upper()
            raise LagunaError(f"{self.where}: not valid {encoding}; {_REMEDY}") from error
        if "\0" in line:
            raise LagunaError(f"{self.where}: a zero byte; {_REMEDY}")
        self._next_line += line.endswith("\n")
        if not self._has_begun:
            line, self._has_begun = line.lstrip(_MARK), True
        return line


def _json_lines(text: _Text) -> Records:
    while line := text.read_line(MOST_RECORD_CHARACTERS + 1):
        if len(line) > MOST_RECORD_CHARACTERS:
            raise too_long(text.where)
        if not (line := line.strip().strip(f"{_MARK},")):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large or too deeply nested").removesuffix(" at")
            raise LagunaError(f"{text.where}: not valid JSON ({cause})") from error
        yield record, text.where


def _json_values(text: _Text, prefix: str) -> Records:
    """The items of an array, or indented objects that follow one another."""
    import ijson

    pending = 0  # characters since the last record

    def pieces() -> Iterator[bytes]:
        nonlocal pending
        while piece := text.read_line(_PIECE):
            if (pending := pending + len(piece)) > MOST_RECORD_CHARACTERS + _PIECE:
                raise too_long(text.where)
            yield piece.encode()

    source = ijson.from_iter(pieces())
    events = ijson.basic_parse(source, multiple_values=not prefix, buf_size=4 * _PIECE)
    try:
        for number, record in enumerate(ijson.items(ijson.parse(_plain(events)), prefix), 1):
            pending = 0
            yield record, f"{text.shown}, record {number}, line {text.line}"
    except (ijson.JSONError, ValueError, ArithmeticError, SystemError) as error:
        cause = str(error).partition("\n")[0].rpartition("error: ")[2].rstrip(".")
        raise LagunaError(f"{text.where}: not valid JSON ({cause})") from error


def _plain(events: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """With floats, as `json` gives them. ijson's memory grows with the square of the depth."""
    depth = 0
    for event, value in events:
        depth += event.startswith("start") - event.startswith("end")
        if depth > _MOST_DEPTH:
            raise ValueError("too deeply nested")
        yield event, float(value) if isinstance(value, Decimal) else value


def _parquet(path: Path, shown: Path) -> Records:
    with path.open("rb") as file:
        table = parquet.ParquetFile(file, buffer_size=_PIECE, pre_buffer=False)
        columns = used_fields(table.schema_arrow.names, str(shown))
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((row, f"{shown}, row {number}") for number, row in enumerate(rows, 1))
