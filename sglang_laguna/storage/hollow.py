"""Copies of a hub model's shards that have the headers, and holes in the place of the tensors.

They are sparse files of the true size, so every check of a header works on them as on the real
ones. Their tensors read as zeros: they must never reach the hub's cache, or a server.
"""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import HfApi, hf_hub_url, is_offline_mode
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from sglang_laguna.storage.files import LENGTH_BYTES
from sglang_laguna.storage.hub import Snapshot, hub_errors
from sglang_laguna.storage.tensor_file import MAX_HEADER_BYTES
from sglang_laguna.storage.threads import in_parallel

_SHARDS = "*.safetensors"
_TIMEOUT_SECONDS = 30


def write_hollow_shards(snapshot: Snapshot, folder: Path) -> None:
    """Those that `folder` lacks."""
    if is_offline_mode():
        return

    def write(shard: RepoFile) -> None:
        url = hf_hub_url(snapshot.repo, shard.path, revision=snapshot.commit)
        start = _first_bytes(url, min(LENGTH_BYTES, shard.size))
        # A header that cannot be right is left for the reader to refuse.
        length = LENGTH_BYTES + int.from_bytes(start, "little")
        if length <= min(shard.size, LENGTH_BYTES + MAX_HEADER_BYTES):
            start = _first_bytes(url, length)
        with (folder / shard.path).open("xb") as file:
            file.write(start)
            file.truncate(shard.size)

    with hub_errors(snapshot.repo):
        shards = [
            entry
            for entry in HfApi().list_repo_tree(snapshot.repo, revision=snapshot.commit)
            if isinstance(entry, RepoFile) and "/" not in entry.path
            if Path(entry.path).match(_SHARDS) and not (folder / entry.path).exists()
        ]
        list(in_parallel(write, shards))


def _first_bytes(url: str, count: int) -> bytes:
    """The client's own reader of headers would take a whole file from a mirror without ranges."""
    data = bytearray()
    if count:
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        with http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as reply:
            hf_raise_for_status(reply)
            for piece in reply.iter_bytes():
                data += piece
                if len(data) > count:
                    break
    return bytes(data[:count])
