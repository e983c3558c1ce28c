"""Letting runs with the same settings share a folder, and keeping others out of it."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from sglang_laguna.convert.work.folder import Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import errors_at

# Long enough for a run that started at the same moment to record its settings.
_PATIENCE_SECONDS, _RETRY_SECONDS = 10.0, 0.05


@contextmanager
def claimed(
    folder: Path, record: Callable[[], None], is_recorded: Callable[[], bool]
) -> Iterator[None]:
    """Hold `folder`, beside any other runs that have the same settings.

    Only a run that has it to itself may `record` its settings. filelock has no shared `flock`.
    This one is on the folder itself, so it leaves no file, and it dies with its process.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with _opened(folder) as descriptor:
            if _take(descriptor, fcntl.LOCK_EX):
                record()
            # Changing a lock's kind lets go of it for a moment, so even our own record is checked.
            if _take(descriptor, fcntl.LOCK_SH) and is_recorded():
                yield
                return
        time.sleep(_RETRY_SECONDS)
    raise LagunaError(
        f"a conversion with other settings is running in {folder}; "
        "wait for it, or choose another folder"
    )


@contextmanager
def unless_claimed(folder: Path) -> Iterator[bool]:
    """Whether no run holds `folder`. If so, none can until the block ends."""
    with _opened(folder) as descriptor:
        yield _take(descriptor, fcntl.LOCK_EX)


def turn(work: Work, name: str) -> BaseFileLock:
    """Lets one run at a time do the part of the work that has this name."""
    return FileLock(work.locks_folder / name)


def share_out(work: Work, layers: Iterable[int], do: Callable[[int], object]) -> None:
    """`do` each layer while no other run does. Those that another has now are left for last."""
    busy = []
    for layer in layers:
        try:
            with turn(work, f"layer-{layer}").acquire(blocking=False):
                do(layer)
        except Timeout:
            busy.append(layer)
    for layer in busy:
        with turn(work, f"layer-{layer}"):
            do(layer)


def _take(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    with errors_at(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
