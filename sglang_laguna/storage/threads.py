"""The thread pool that reads and writes many files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# More threads than this only queue for the interpreter lock.
_MAX_THREADS = 8
_MIN_THREADS = 2


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], ranks: int = 1
) -> Iterator[Result]:
    """Results in order, so that of several faults the same one is always reported.

    `ranks` that work at once share the threads, since more would only get in each other's way.
    """
    threads = min(_MAX_THREADS, 2 * (os.cpu_count() or 1))
    with ThreadPoolExecutor(max(_MIN_THREADS, threads // ranks)) as pool:
        yield from pool.map(work, items)
