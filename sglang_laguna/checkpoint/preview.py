"""A model as its descriptions and tensor headers show it. No weight is downloaded or read."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sglang_laguna.checkpoint.codebooks import STORAGE_FILE
from sglang_laguna.checkpoint.hybrid import (
    DESCRIPTIONS,
    Checkpoint,
    open_checkpoint,
    open_headers,
    read_config,
)
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.hollow import write_hollow_shards
from sglang_laguna.storage.hub import Snapshot, commit_of, local_folder
from sglang_laguna.storage.tensor_folder import INDEX_NAME, has_shards


@dataclass(frozen=True)
class Preview:
    folder: Path
    snapshot: Snapshot | None = None  # of a hub id, whose `folder` is temporary

    @property
    def has_shards(self) -> bool:
        """A folder for `--load-format dummy` has none."""
        return has_shards(self.folder)

    def checkpoint(self, needs_shards: bool = False) -> Checkpoint:
        """Its tensors must not be read. Without shards it is what the descriptions say."""
        if needs_shards or self.has_shards:
            return open_headers(self.folder)
        return open_checkpoint(self.folder, weights=False)

    def shown(self, text: str) -> str:
        """With the hub id in the place of the temporary folder."""
        return text.replace(str(self.folder), self.snapshot.repo) if self.snapshot else text


@contextmanager
def preview(model: str | os.PathLike[str], revision: str | None = None) -> Iterator[Preview]:
    if folder := local_folder(model):
        yield Preview(folder)
        return
    # Offline servers would lose their weights if the cached branch moved to a commit without any.
    snapshot = Snapshot.open(str(model), commit_of(str(model), revision), None, DESCRIPTIONS)
    read_config(snapshot.folder, snapshot)  # an unknown model costs no more requests
    snapshot.fetch([INDEX_NAME])
    snapshot.fetch_if_possible([STORAGE_FILE])
    with tempfile.TemporaryDirectory(prefix="sglang-laguna-") as scratch:
        found = Preview(Path(scratch), snapshot)
        # Folders are made anew, so that no hollow shard can reach the cache through a link.
        for cached in filter(Path.is_file, snapshot.folder.rglob("*")):
            link = found.folder / cached.relative_to(snapshot.folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(cached)
        write_hollow_shards(snapshot, found.folder)
        try:
            yield found
        except LagunaError as error:
            raise LagunaError(found.shown(str(error))) from None
