"""Where a conversion's weights and text came from, and noticing that the weights have changed."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.convert.work.records import read_record, write_record
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.digests import host_digests
from sglang_laguna.storage.hashes import check_hashes


@dataclass(frozen=True)
class Provenance:
    name: str = ""
    revision: str | None = None  # the hub's commit
    digests: dict[str, str] = field(default_factory=dict)  # SHA-256, by shard
    # What the file system said of each shard then. While that holds, it is not read again.
    stamps: dict[str, list[int]] = field(default_factory=dict)
    prefixes: list[str] = field(default_factory=list)  # digests of the calibration tokens
    text: str | None = None  # a `Text`; earlier releases did not say

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.digests, sort_keys=True).encode()).hexdigest()


def read_provenance(work: Work) -> Provenance:
    """Empty for a folder that an earlier release began."""
    if not work.provenance_path.exists():
        return Provenance()
    return read_record(work.provenance_path, Provenance, "calibrate")


def record_text(work: Work, prefixes: list[str], text: str | None) -> None:
    recorded = read_provenance(work)
    if (found := replace(recorded, prefixes=prefixes, text=text or recorded.text)) != recorded:
        write_record(work.provenance_path, found)


def check_source(work: Work, source: Source) -> None:
    """Record every byte of the weights the first time, and refuse any change after that."""
    recorded = read_provenance(work)
    stamps = {path.name: _stamp(path) for path in source.base.shards}
    if stamps == recorded.stamps:
        return
    moved = [p for p in source.base.shards if stamps[p.name] != recorded.stamps.get(p.name)]
    digests = {shard: digest for shard, digest in recorded.digests.items() if shard in stamps}
    check_hashes(source.folder, moved)
    with host_digests(source.folder) as host:
        known = {path: digest for path in moved if (digest := host.known(path))}
        known |= host.compute([path for path in moved if path not in known])
    digests |= {path.name: known[path] for path in moved}
    if not recorded.digests:
        name, revision = _name_and_revision(source.folder.resolve())
        recorded = replace(recorded, name=name, revision=revision)
    elif changed := sorted(digests.items() ^ recorded.digests.items()):
        raise LagunaError(
            f"{source.folder / changed[0][0]} has changed since this conversion began; "
            f"restore it, or delete {work.folder} and the output to start again"
        )
    write_record(work.provenance_path, replace(recorded, digests=digests, stamps=stamps))


def _name_and_revision(folder: Path) -> tuple[str, str | None]:
    if folder.match("models--*/snapshots/*"):  # as the hub's cache has models--OWNER--NAME
        return "/".join(folder.parents[1].name.split("--")[1:]), folder.name
    return folder.name, None


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
