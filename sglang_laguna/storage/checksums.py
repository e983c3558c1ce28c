"""The converter's record of its files' SHA-256 digests."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sglang_laguna.storage.fields import as_model
from sglang_laguna.storage.files import CHUNK_BYTES, errors_at, read_json, regular_size, write_json
from sglang_laguna.storage.threads import in_parallel

CHECKSUMS_NAME = "laguna-checksums.json"


class _Checksums(BaseModel):
    algorithm: Literal["sha256"] = "sha256"
    files: dict[str, str]


def file_digest(path: Path) -> str:
    """In large pieces, since after each one threads queue for the interpreter."""
    digest = hashlib.sha256()
    with errors_at(path):
        buffer = memoryview(bytearray(min(CHUNK_BYTES, regular_size(path) + 1)))
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
    return digest.hexdigest()


def write_checksums(folder: Path, digests: Mapping[Path, str]) -> None:
    files = {path.relative_to(folder).as_posix(): digests[path] for path in sorted(digests)}
    write_json(folder / CHECKSUMS_NAME, _Checksums(files=files).model_dump())


def read_checksums(folder: Path) -> dict[str, str]:
    """Digests by relative name; none if the folder has no record."""
    if not (path := folder / CHECKSUMS_NAME).exists():
        return {}
    document = read_json(path)
    with errors_at(path):
        return as_model(_Checksums, document, "the record").files


def present_files(folder: Path, moved: Mapping[str, Path] | None = None) -> dict[str, Path]:
    """By relative name. `moved` gives the present place of subfolders, by their names."""
    return {
        Path(name, path.relative_to(root)).as_posix(): path
        for name, root in {"": folder, **(moved or {})}.items()
        for path in root.rglob("*")
    }


def changed_files(folder: Path, digests: Mapping[str, str]) -> Iterator[str]:
    """A phrase for each file that is not as recorded. No recorded name becomes a path."""
    present = present_files(folder)

    def fault(name: str) -> str | None:
        if name not in present:
            return f"{name} is missing"
        return None if file_digest(present[name]) == digests[name].lower() else f"{name} differs"

    return filter(None, in_parallel(fault, digests))
