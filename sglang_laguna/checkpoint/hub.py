"""Models named by a hub id. Every file of one model comes from one commit."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

from sglang_laguna.checkpoint.settings import UNFINISHED_MARKER, user_path
from sglang_laguna.checkpoint.tier_map import map_name
from sglang_laguna.errors import LagunaError

# What a model keeps beside its weights.
COMPANIONS = ("*.json", "*.jinja", "*.py", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*")
EXTRA_TEMPLATES = "additional_chat_templates/*.jinja"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DESCRIPTIONS = [
    "config.json",
    "hf_quant_config.json",
    UNFINISHED_MARKER,
    map_name("*"),
    f"*/{map_name('*')}",
]


@dataclass(frozen=True)
class Snapshot:
    """A commit of a hub repository, and the cache folder that holds what was fetched of it."""

    repo: str
    folder: Path
    cache_dir: str | None

    @classmethod
    def open(cls, repo: str, revision: str | None, cache_dir: str | None) -> Snapshot:
        """Fetch the config and the tier maps."""
        return cls(repo, _download(repo, revision, cache_dir, _DESCRIPTIONS), cache_dir)

    @property
    def commit(self) -> str:
        return self.folder.name

    def fetch_base(self) -> None:
        wanted = ["*.safetensors", "*.safetensors.index.json"]
        _download(self.repo, self.commit, self.cache_dir, wanted, unwanted=["*/*"])

    def fetch_folder(self, folder: Path) -> None:
        """Fetch the safetensors files below `folder` that the cache lacks."""
        prefix = glob.escape(folder.relative_to(self.folder).as_posix())
        _download(self.repo, self.commit, self.cache_dir, [f"{prefix}/*.safetensors"])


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
    wanted = ["*.safetensors", "*.md", *COMPANIONS]
    commit = _download(str(model_path), revision, None, wanted, ["*/*"]).name
    return _download(str(model_path), commit, None, [EXTRA_TEMPLATES])


def _download(
    repo: str,
    revision: str | None,
    cache_dir: str | None,
    wanted: list[str],
    unwanted: list[str] | None = None,
) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            repo,
            revision=revision,
            cache_dir=cache_dir,
            allow_patterns=wanted,
            ignore_patterns=unwanted,
        )
    except Exception as error:  # the client passes on the errors of its HTTP and Xet libraries
        cause = " ".join(str(error).split()) or type(error).__name__
        raise LagunaError(
            f"{repo}: there is no such folder, and fetching it from the hub failed ({cause})."
        ) from error
    return Path(folder)
