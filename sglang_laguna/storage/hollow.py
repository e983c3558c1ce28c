"""Copies of a hub model's shards that have the headers, and holes in the place of the tensors.

They are sparse files of the true size, so every check of a header works on them as on the real
ones. Their tensors read as zeros: they must never reach the hub's cache, or a server.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, hf_hub_url, is_offline_mode
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from sglang_laguna.storage.files import LENGTH_BYTES, errors_at
from sglang_laguna.storage.hub import Snapshot
from sglang_laguna.storage.retries import patiently
from sglang_laguna.storage.tensor_file import MAX_HEADER_BYTES
from sglang_laguna.storage.threads import in_parallel

_TIMEOUT_SECONDS = 30


def write_hollow_shards(snapshot: Snapshot, folder: Path) -> None:
    """Those that `folder` lacks."""
    if is_offline_mode():
        return
    repo, commit, nested = snapshot.repo, snapshot.commit, snapshot.nested_shards()

    def write(shard: RepoFile) -> None:
        url = hf_hub_url(repo, shard.path, revision=commit)
        start = patiently(repo, partial(_first_bytes, url, min(LENGTH_BYTES, shard.size)))
        # A header that cannot be right is left for the reader to refuse.
        length = LENGTH_BYTES + int.from_bytes(start, "little")
        if length <= min(shard.size, LENGTH_BYTES + MAX_HEADER_BYTES):
            start = patiently(repo, partial(_first_bytes, url, length))
        with errors_at(path := folder / shard.path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(start)
                file.truncate(shard.size)

    def is_shard(path: PurePosixPath) -> bool:
        if len(path.parts) == 1:
            return path.suffix == ".safetensors"
        return str(path) in nested and not path.is_absolute() and ".." not in path.parts

    tree = partial(HfApi().list_repo_tree, repo, revision=commit, recursive=bool(nested))
    shards = [
        entry
        for entry in patiently(repo, lambda: list(tree()))
        if isinstance(entry, RepoFile) and is_shard(PurePosixPath(entry.path))
        if not (folder / entry.path).exists()
    ]
    list(in_parallel(write, shards))


def _first_bytes(url: str, count: int) -> bytes:
    """The client's own reader of headers would take a whole file from a mirror without ranges."""
    data = bytearray()
    if count:
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as reply:
            hf_raise_for_status(reply)
            for piece in reply.iter_bytes():
                data += piece
                if len(data) > count:
                    break
    if len(data) < count:
        raise EOFError(f"{url} ended after {len(data)} of {count} bytes")
    return bytes(data[:count])
