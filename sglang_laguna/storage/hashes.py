"""Holding files against the digests that are recorded of them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.checksum_lists import Record, foreign_records
from sglang_laguna.storage.checksums import CHECKSUMS_NAME, read_checksums
from sglang_laguna.storage.digests import host_digests


class Comparison(NamedTuple):
    compared: set[Path]
    changed: dict[Path, Record]  # each with a record that it contradicts


def check_hashes(
    folder: Path,
    files: Iterable[Path],
    moved: Mapping[str, Path] | None = None,
    also: Iterable[Path] = (),
) -> None:
    for path, record in compare_hashes(folder, files, moved, also).changed.items():
        raise LagunaError(
            f"{path}: its SHA-256 differs from that in {record.path}; {_remedy(path, record)}."
        )


def _remedy(path: Path, record: Record) -> str:
    """The hub's client brings back whatever is deleted from its cache."""
    if record.path.parent.name in ("blobs", "trees"):
        return f"delete {path.resolve()}, and start again"
    if record.path.match("snapshots/*/*"):
        return (
            "the repository itself is inconsistent. If that record is out of date, "
            "download with --local-dir, and delete it there"
        )
    excuse = "it is another model's" if record.may_be_copied else "you changed the file"
    return f"fetch the file again, or delete that record if {excuse}"


def compare_hashes(
    folder: Path,
    files: Iterable[Path],
    moved: Mapping[str, Path] | None = None,
    also: Iterable[Path] = (),
    afresh: bool = False,
) -> Comparison:
    """By the records in `folder`, and `also` in those others.

    `moved` gives the present place of subfolders that the converter's list in `folder` names.
    A file that this host has found right is read again only `afresh`, or once it has changed.
    """
    files, claims = list(files), list[tuple[Record, dict[Path, str]]]()
    for home in dict.fromkeys([folder, *also]):
        here = _by_name(files, {"": home})
        elsewhere = _by_name(files, moved) if moved and home == folder else {}
        ours = {name: digest.lower() for name, digest in read_checksums(home).items()}
        claims += _claims([Record(home / CHECKSUMS_NAME, ours)], here | elsewhere)
        claims += _claims(foreign_records(home, here), here)
    wanted: dict[Path, set[str]] = {}
    for _, claimed in claims:
        for path, digest in claimed.items():
            wanted.setdefault(path, set()).add(digest)
    if not wanted:
        return Comparison(set(), {})
    with host_digests(folder) as host:
        found = {} if afresh else {path: host.known(path) for path in wanted}
        found |= host.compute([path for path in wanted if found.get(path) not in wanted[path]])
    vouched = {path for record, claimed in claims if not record.may_be_copied for path in claimed}
    changed: dict[Path, Record] = {}
    for record, claimed in claims:
        wrong = [path for path, digest in claimed.items() if found[path] != digest]
        # A list that fits no file, where a surer record has them all, came with the source model.
        if not (record.may_be_copied and len(wrong) == len(claimed) and vouched >= set(wrong)):
            changed |= {path: record for path in wrong if path not in changed}
    return Comparison(set(wanted), dict(sorted(changed.items())))


def _by_name(files: list[Path], roots: Mapping[str, Path]) -> dict[str, Path]:
    """As strings: pathlib would take a second over the thousands of files of a tail."""
    named: dict[str, Path] = {}
    for prefix, root in roots.items():
        start = os.path.join(root, "")
        inside = (path for path in files if str(path).startswith(start))
        named |= {os.path.join(prefix, str(path).removeprefix(start)): path for path in inside}
    return named


def _claims(
    records: Iterable[Record], named: Mapping[str, Path]
) -> Iterator[tuple[Record, dict[Path, str]]]:
    """Some lists leave out a file's subfolder, and some give the path that it had elsewhere."""
    counts = Counter(path.name for path in named.values())
    by_leaf = {path.name: path for path in named.values() if counts[path.name] == 1}
    for record in records:
        claimed = {named[name]: it for name, it in record.digests.items() if name in named}
        if record.may_be_copied:
            leaves = Counter(name.rpartition("/")[2] for name in record.digests)
            for name, digest in record.digests.items():
                leaf = name.rpartition("/")[2]
                is_loose = name == leaf or name.startswith("/")
                if is_loose and leaves[leaf] == 1 and leaf in by_leaf:
                    claimed.setdefault(by_leaf[leaf], digest)
        yield record, claimed
