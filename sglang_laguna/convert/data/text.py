"""Calibration and evaluation text: from a file to documents, in a fixed random order."""

from __future__ import annotations

import random
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from sglang_laguna.convert.data.files import records
from sglang_laguna.convert.data.records import Document, characters_in, document_of
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import errors_at

_LARGE_BYTES = 1 << 28


class FileDocuments:
    """A file's documents. None is kept: each pass over them reads the file again."""

    def __init__(self, path: Path, say: Callable[[str], object]) -> None:
        self.path = self._stored = path
        with errors_at(path):
            if path.is_fifo():  # it could be read only once
                self._scratch = tempfile.TemporaryDirectory(prefix="sglang-laguna-")
                self._stored = Path(self._scratch.name, "text")
                with path.open("rb") as pipe, self._stored.open("wb") as copy:
                    shutil.copyfileobj(pipe, copy)
        if self._stored.is_file() and self._stored.stat().st_size > _LARGE_BYTES:
            say(f"Reading all of {path}, to draw from it evenly.")
        self._count = self.characters = total = 0
        for document in self._found():
            total += 1
            if document is not None:
                self._count += 1
                self.characters += characters_in(document)
        if not self._count:
            raise LagunaError(f"{path} holds no text")
        if empty := total - self._count:
            say(f"Skipped {empty} empty of the {total} records in {path}.")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Document]:
        count = 0
        for document in islice(filter(None, self._found()), self._count):
            count += 1
            yield document
        if count < self._count:
            raise LagunaError(f"{self.path} has changed while it was being read")

    def _found(self) -> Iterator[Document | None]:
        return (document_of(*record) for record in records(self._stored, self.path))


Documents: TypeAlias = FileDocuments | list[Document]


def read_documents(path: Path, say: Callable[[str], object] = print) -> Documents:
    """Check all of a Parquet file, or of plain text or JSON that may be compressed."""
    return FileDocuments(path, say)


def total_characters(documents: Documents) -> int:
    if isinstance(documents, FileDocuments):
        return documents.characters
    return sum(map(characters_in, documents))


def drawn(documents: Documents, characters: int) -> Iterator[Document]:
    """All of them, in a fixed random order. The first pass fetches about `characters`."""
    order = _shuffled(len(documents))
    count = 1 + characters * len(documents) // max(1, total_characters(documents))
    while numbers := list(islice(order, count)):
        wanted, fetched = set(numbers), {}
        for number, document in enumerate(islice(documents, max(numbers) + 1)):
            if number in wanted:
                fetched[number] = document
        yield from map(fetched.pop, numbers)
        count *= 2


def _shuffled(count: int) -> Iterator[int]:
    """`Random(0).sample(range(count), count)`, in memory that follows how many are taken.

    Scratch folders and checkpoints record digests of the tokens, so the order must never change.
    """
    rng, moved = random.Random(0), dict[int, int]()
    for last in reversed(range(count)):
        chosen = rng.randrange(last + 1)
        yield moved.get(chosen, chosen)
        moved[chosen] = moved.pop(last, last)
