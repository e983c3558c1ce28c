"""Building the kernel libraries that a run will need, before it times anything."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.layer.cases import TIERS
from benchmarks.layer.events import Task
from benchmarks.layer.runners import RUNNERS
from sglang_laguna.ops import cuda, jit


def compile_ahead(tasks: Iterable[Task]) -> None:
    """Side by side, since one build leaves most cores idle while its longest file ends."""
    arch = cuda.card_arch(0)
    targets = {
        jit.Target(arch, frozenset(TIERS[task.cases[0].tier].shares), RUNNERS[task.runner].int8)
        for task in tasks
        if not RUNNERS[task.runner].packages
    }
    # One that fails is tried again by its runner, which records why.
    with ThreadPoolExecutor() as pool:
        for target in targets:
            pool.submit(jit.library_for, target)
