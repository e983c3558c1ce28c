"""The SHA-256 of each file of an unfinished output, from the bytes that were to be written."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from sglang_laguna.convert.work.begun import TAIL_FOLDER
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.checksums import file_digest, read_checksums
from sglang_laguna.storage.files import read_json, write_json

_FOLDER = ".digests"


class Digests:
    """The tail's lie in its own folder, with which they are copied between hosts."""

    def __init__(self, out: Path) -> None:
        self._out = out

    def write(self, path: Path, write: Callable[[], str]) -> None:
        """`write` makes the file, and returns its digest."""
        self._record(path).unlink(missing_ok=True)
        write_json(self._record(path), {"sha256": write()})

    def recorded(self, path: Path) -> str | None:
        if (record := self._record(path)).exists():
            return read_json(record).get("sha256")
        return self._gathered.get(path.relative_to(self._out).as_posix())

    def checked(self, path: Path) -> str:
        """The file's digest. Earlier releases recorded none for the tail files that they left."""
        if self.recorded(path) not in (None, found := file_digest(path)):
            raise LagunaError(f"{path}: the file has changed since it was written.")
        return found

    def forget(self) -> None:
        """Once they are gathered in the folder's checksums."""
        for folder in (self._out, self._out / TAIL_FOLDER):
            shutil.rmtree(folder / _FOLDER, ignore_errors=True)

    @cached_property
    def _gathered(self) -> dict[str, str]:
        return read_checksums(self._out)

    def _record(self, path: Path) -> Path:
        tail = self._out / TAIL_FOLDER
        root = tail if path.is_relative_to(tail) else self._out
        return root / _FOLDER / f"{'-'.join(path.relative_to(root).parts)}.json"
