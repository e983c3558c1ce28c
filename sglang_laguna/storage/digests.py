"""Files' SHA-256 digests, which a host computes once and remembers until a file changes."""

from __future__ import annotations

import hashlib
import os
import tempfile
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from sglang_laguna.errors import LagunaError
from sglang_laguna.progress import progress
from sglang_laguna.storage.caches import cache_folder
from sglang_laguna.storage.checksums import file_digest
from sglang_laguna.storage.files import errors_at, read_json, write_json

_MOST_REMEMBERED = 50_000  # files of one folder, over all their versions and hosts
_LEAST_ANNOUNCED = 1 << 30  # bytes
_SECOND = 10**9
# A file's times move in steps, so a change within one step of the last would not show in them.
_FINE_STEP, _COARSE_STEP = _SECOND // 50, 2 * _SECOND


class HostDigests:
    """Those that this host knows of one folder's files."""

    def __init__(self, by_stamp: dict[str, str]) -> None:
        self.by_stamp = by_stamp

    def known(self, path: Path) -> str | None:
        return self.by_stamp.get(_stamp(path))

    def compute(self, paths: Collection[Path]) -> dict[Path, str]:
        """On every core. A file cannot be split, so the largest go first."""
        sizes = {path: _status(path).st_size for path in paths}
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        shown = len(order) if sum(sizes.values()) >= _LEAST_ANNOUNCED else 0
        digests = {}
        with (
            progress("Checking hashes", shown, "file") as bar,
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
        ):
            for path, digest in zip(order, pool.map(self._compute, order), strict=True):
                digests[path] = digest
                bar.update()
        return digests

    def _compute(self, path: Path) -> str:
        stamp, changed = _stamp(path), _status(path).st_ctime_ns
        step = _FINE_STEP if changed % _SECOND else _COARSE_STEP
        time.sleep(min(step, max(0, changed + step - time.time_ns())) / _SECOND)
        digest = file_digest(path)
        if _stamp(path) == stamp:
            self.by_stamp[stamp] = digest
        return digest


@contextmanager
def host_digests(folder: Path) -> Iterator[HostDigests]:
    """Processes that start together take turns, so that only the first reads the files."""
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    with ExitStack() as stack:
        record, stored = None, {}
        for place in _places():
            with suppress(OSError, NotImplementedError):  # read-only, or without locks
                place.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=place).close()  # a read-only cache may hold the lock
                stack.enter_context(FileLock(place / f"{name}.lock"))
                record = place / f"{name}.json"
                break
        with suppress(LagunaError):  # a lost record costs only time
            stored = read_json(record) if record else {}
        digests = HostDigests({key: it for key, it in stored.items() if isinstance(it, str)})
        try:
            yield digests
        finally:
            if record and digests.by_stamp != stored:
                with suppress(LagunaError):
                    write_json(record, dict(list(digests.by_stamp.items())[-_MOST_REMEMBERED:]))


def _places() -> Iterator[Path]:
    yield cache_folder() / "hashes"
    with suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"sglang-laguna-hashes-{os.getuid()}")
        spare.mkdir(mode=0o700, exist_ok=True)
        # Another user's folder of that name could vouch for any file.
        if (status := spare.lstat()).st_uid == os.getuid() and not status.st_mode & 0o077:
            yield spare


def _status(path: Path) -> os.stat_result:
    with errors_at(path):
        return path.stat()


def _stamp(path: Path) -> str:
    """No program can put `ctime` back. The device's number is left out: a new mount changes it."""
    status = _status(path)
    return f"{path.name} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
