"""Models named by a hub id. Every file of one model comes from one commit."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sglang_laguna.errors import LagunaError
from sglang_laguna.progress import DownloadLines
from sglang_laguna.storage.files import user_path
from sglang_laguna.storage.retries import patiently
from sglang_laguna.storage.tensor_folder import INDEX_NAME, read_index

# What a model keeps beside its weights.
COMPANIONS = ("*.json", "*.jinja", "*.py", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*")
EXTRA_TEMPLATES = "additional_chat_templates/*.jinja"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Snapshot:
    """A commit of a hub repository, and the cache folder that holds what was fetched of it."""

    repo: str
    folder: Path
    cache_dir: str | None

    @classmethod
    def open(
        cls, repo: str, revision: str | None, cache_dir: str | None, wanted: Sequence[str]
    ) -> Snapshot:
        """Choose the commit, and fetch its files that match `wanted`."""
        return cls(repo, Path(_ask_hub(repo, revision, cache_dir, wanted)), cache_dir)

    @property
    def commit(self) -> str:
        return self.folder.name

    def fetch(self, wanted: Sequence[str], unwanted: Sequence[str] = ()) -> None:
        _ask_hub(self.repo, self.commit, self.cache_dir, wanted, unwanted)

    def fetch_if_possible(self, wanted: Sequence[str]) -> None:
        """For files that serving does not need, so that a cache without them works offline."""
        with suppress(LagunaError):
            self.fetch(wanted)

    def has(self, pattern: str) -> bool:
        """Whether the commit has a file that matches, without fetching it."""
        from huggingface_hub import is_offline_mode

        if is_offline_mode():
            return any(self.folder.glob(pattern))
        return bool(_ask_hub(self.repo, self.commit, self.cache_dir, [pattern], dry_run=True))

    def fetch_shards(self) -> None:
        """The folder's own, and any in subfolders that the index lists."""
        self.fetch(["*.safetensors", INDEX_NAME], unwanted=["*/*"])
        if nested := self.nested_shards():
            self.fetch(list(map(glob.escape, nested)))

    def nested_shards(self) -> set[str]:
        """By the index, which must have been fetched."""
        shards = set(read_index(self.folder).values())
        return {shard for shard in shards if "/" in shard and shard.endswith(".safetensors")}

    def fetch_folder(self, folder: Path) -> None:
        """Fetch the safetensors files below `folder` that the cache lacks."""
        self.fetch([f"{glob.escape(folder.relative_to(self.folder).as_posix())}/*.safetensors"])


def commit_of(repo: str, revision: str | None) -> str | None:
    """Unlike a download, this leaves the cache's branches where they are. Offline it cannot ask."""
    from huggingface_hub import HfApi, is_offline_mode

    if is_offline_mode():
        return revision
    return patiently(repo, partial(HfApi().model_info, repo, revision=revision)).sha


def local_folder(model_path: str | os.PathLike[str]) -> Path | None:
    """The folder that `model_path` names, or `None` if it is a hub id."""
    folder = user_path(model_path)
    if os.path.isdir(folder):
        return folder
    if os.path.lexists(folder) or not _HUB_ID.fullmatch(os.fspath(model_path)):
        raise LagunaError(f"{model_path}: this is neither a folder nor a hub id (owner/name).")
    return None


def fetch_model(model_path: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder of an ordinary model. Of a hub id, weights in other formats are left out."""
    if folder := local_folder(model_path):
        return folder
    snapshot = Snapshot.open(str(model_path), revision, None, ["config.json", EXTRA_TEMPLATES])
    snapshot.fetch(["*.md", *COMPANIONS], unwanted=["*/*"])
    snapshot.fetch_shards()
    return snapshot.folder


def _ask_hub(
    repo: str,
    revision: str | None,
    cache_dir: str | None,
    wanted: Sequence[str],
    unwanted: Sequence[str] = (),
    dry_run: bool = False,
) -> Any:
    from huggingface_hub import is_offline_mode, snapshot_download

    download = partial(
        snapshot_download,
        repo,
        revision=revision,
        cache_dir=cache_dir,
        allow_patterns=list(wanted),
        ignore_patterns=list(unwanted),
        # Unless told, the client asks the hub for a commit's file list, which old caches lack.
        local_files_only=is_offline_mode(),
        dry_run=dry_run,
        tqdm_class=None if sys.stderr.isatty() and not dry_run else DownloadLines,
    )
    return patiently(repo, download)
