"""The records of a text file, one at a time, so that its size does not matter."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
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
_MARK = "\ufeff"  # joined files keep their byte-order marks
_BETWEEN_RECORDS = re.compile(rf"[\s,{_MARK}]*")
_LONGEST_TOKEN = 16  # an error nearer than this to the end of a piece may only be where it was cut
_PIECE = 1 << 18  # characters or bytes
_ROWS_AT_ONCE = 32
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
            else:
                yield from _json_values(text)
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


def _json_values(text: _Text) -> Records:
    """Values that follow one another, perhaps in an array. `json` parses each, in every layout.

    Streaming parsers refuse or change what `json.dump` writes: NaN, or half a surrogate pair.
    """
    decoder, held, at, line, is_whole = json.JSONDecoder(), "", 0, 1, False
    bracket = "["  # the one that may come next; only the first value may be an array

    def move_to(end: int) -> None:
        nonlocal at, line
        at, line = end, line + held.count("\n", at, end)

    while True:
        move_to(_BETWEEN_RECORDS.match(held, at).end())  # type: ignore[union-attr]
        where = f"{text.shown}, line {line}"
        if at < len(held):
            if held[at] == bracket:
                at, bracket = at + 1, "]" if bracket == "[" else ""
                continue
            bracket = bracket.replace("[", "")
            try:
                record, end = decoder.raw_decode(held, at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(held) - _LONGEST_TOKEN or "Unterminated" in error.msg
                if is_whole or not may_be_cut:
                    found = line + held.count("\n", at, error.pos)
                    cause = error.msg.removesuffix(" at") + f", on line {found}" * (found != line)
                    raise LagunaError(f"{where}: not valid JSON ({cause})") from error
            except (ValueError, RecursionError) as error:
                cause = "too large or too deeply nested"
                raise LagunaError(f"{where}: not valid JSON ({cause})") from error
            else:
                yield record, where
                move_to(end)
                continue
        elif is_whole:
            if bracket == "]":
                raise LagunaError(f"{where}: the JSON array is not closed")
            return
        if (begun := len(held) - at) > MOST_RECORD_CHARACTERS:
            raise too_long(where)
        more = text.read(min(max(_PIECE, begun), MOST_RECORD_CHARACTERS + 1 - begun))
        held, at, is_whole = held[at:] + more, 0, not more


def _parquet(path: Path, shown: Path) -> Records:
    with path.open("rb") as file:
        table = parquet.ParquetFile(file, buffer_size=_PIECE, pre_buffer=False)
        columns = used_fields(table.schema_arrow.names, str(shown))
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((row, f"{shown}, row {number}") for number, row in enumerate(rows, 1))
