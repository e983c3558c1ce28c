"""Keeping two conversions with different settings out of one folder."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import errors_at

# Long enough for a run that started at the same moment to record its settings.
_PATIENCE_SECONDS, _RETRY_SECONDS = 10.0, 0.05


@contextmanager
def claimed(
    folders: Sequence[Path], record: Callable[[], None], is_recorded: Callable[[], bool]
) -> Iterator[None]:
    """Hold `folders`, beside any other runs that have the same settings.

    Only a run that has them to itself may `record` its settings. The locks are on the folders
    themselves, so they leave no files, and they die with their process.
    """
    with ExitStack() as stack:
        descriptors = [stack.enter_context(_opened(folder)) for folder in folders]

        def take(kind: int) -> bool:
            try:
                for descriptor in descriptors:
                    fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                take(fcntl.LOCK_UN)
                return False
            return True

        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            if take(fcntl.LOCK_EX):
                record()
            # Changing a lock's kind lets go of it for a moment, so even our own record is checked.
            if take(fcntl.LOCK_SH) and is_recorded():
                break
            take(fcntl.LOCK_UN)
            if time.monotonic() > deadline:
                raise LagunaError(
                    f"a conversion with other settings is running in {folders[0]} or "
                    f"{folders[-1]}; wait for it, or choose other folders"
                )
            time.sleep(_RETRY_SECONDS)
        yield


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Wait for any other run that is in this block."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    with errors_at(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
