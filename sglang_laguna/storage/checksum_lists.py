"""The places in which other tools record a folder's SHA-256 digests."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import AliasChoices, BaseModel, Field

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.checksums import CHECKSUMS_NAME
from sglang_laguna.storage.fields import as_model
from sglang_laguna.storage.files import read_bytes, read_json_value

_JSON_LISTS = ("checksums.json", "exl3[-_]manifest.json")
_TEXT_LISTS = ("sha256sums", "sha256sum*.txt", "checksums.txt", "*.sha256")
# Patterns of the files in a model's folder that may list digests, in any letter case.
CHECKSUM_LISTS = tuple(
    re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
    for pattern in (CHECKSUMS_NAME, *_JSON_LISTS, *_TEXT_LISTS)
)
_MOST_TEXT_BYTES = 16_000_000  # over 100,000 files
_DIGEST_LENGTH = 64
_HEX = f"[0-9a-fA-F]{{{_DIGEST_LENGTH}}}"
_LINES = (  # sha256sum's, with and without --tag
    re.compile(rf"(?P<digest>{_HEX})(?:\s+\*?(?P<name>.+))?"),
    re.compile(rf"SHA256 ?\((?P<name>.+)\) ?= (?P<digest>{_HEX})"),
)


class Record(NamedTuple):
    path: Path  # where it is written
    digests: dict[str, str]  # by a file's relative name, or by the end of that
    # Converters copy a source's lists along with its tokenizer, but never ours or the hub's.
    may_be_copied: bool = False


class _Entry(BaseModel):
    name: str = Field("", validation_alias=AliasChoices("path", "name", "file", "filename"))
    sha256: str | None = Field(None, validation_alias=AliasChoices("sha256", "lfs_sha256"))


class _Listing(BaseModel):
    """SGLang's `checksums.json`, the manifests of rank-sliced packs, or the hub's file list."""

    files: dict[str, str | _Entry] | list[str | _Entry] = []
    checksums: dict[str, str] = {}
    quantized_shards: list[_Entry] = []
    retained_shards: list[_Entry] = []


def foreign_records(folder: Path, files: Mapping[str, Path]) -> Iterator[Record]:
    """Those that may speak of `files`, which go by relative names. No name becomes a path."""
    yield from _hub_records(folder, files)
    for path in sorted({path for pattern in CHECKSUM_LISTS for path in folder.glob(pattern)}):
        if path.name != CHECKSUMS_NAME and path.is_file():
            listed = _json_list(path) if path.suffix.lower() == ".json" else _text_list(path)
            yield Record(path, _digests(listed), may_be_copied=True)


def _hub_records(folder: Path, files: Mapping[str, Path]) -> Iterator[Record]:
    """The client names a cached file after its digest, and notes that of one in a --local-dir."""
    real = folder.resolve()
    if (tree := real.parent.parent / "trees" / f"{real.name}.json").is_file():
        yield Record(tree, _digests(_json_list(tree)))
    for name, path in files.items():
        if path.is_symlink() and (blob := path.readlink()).parent.name == "blobs":
            yield Record(path.parent / blob, _digests([(name, blob.name)]))
        elif (note := folder / f".cache/huggingface/download/{name}.metadata").is_file():
            yield Record(note, _digests([(name, line) for line in _lines(note)[1:2]]))


def _json_list(path: Path) -> Iterator[tuple[str, str | None]]:
    document = read_json_value(path)
    # Scripts also write what SGLang has under `files` as the whole document.
    is_bare = not isinstance(document, dict) or document.keys().isdisjoint(_Listing.model_fields)
    try:
        listing = as_model(_Listing, {"files": document} if is_bare else document)
    except LagunaError:  # other tools give other files these names
        return
    yield from listing.checksums.items()
    if isinstance(listing.files, dict):
        for name, entry in listing.files.items():
            yield name, entry if isinstance(entry, str) else entry.sha256
    for entry in (*listing.files, *listing.quantized_shards, *listing.retained_shards):
        if isinstance(entry, _Entry):
            yield entry.name, entry.sha256


def _text_list(path: Path) -> Iterator[tuple[str, str | None]]:
    """A digest without a name is that of the file after which the list is named."""
    for line in (it for it in _lines(path) if len(it) >= _DIGEST_LENGTH):
        for match in filter(None, (form.fullmatch(line) for form in _LINES)):
            yield match["name"] or path.stem, match["digest"]


def _lines(path: Path) -> list[str]:
    data = read_bytes(path, _MOST_TEXT_BYTES)
    text = data.decode(json.detect_encoding(data), "replace")  # PowerShell saves UTF-16
    return list(filter(None, map(str.strip, text.splitlines())))


def _digests(listed: Iterable[tuple[str, str | None]]) -> dict[str, str]:
    return {
        name.replace("\\", "/").removeprefix("./"): digest.lower()
        for name, given in listed
        if re.fullmatch(_HEX, digest := (given or "").removeprefix("sha256:"))
    }
