"""Checking, before any work, that what remains to be written will fit."""

from __future__ import annotations

import shutil
from collections import Counter
from pathlib import Path

from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec

GIB = 1 << 30
_MARGIN = 1.02  # headers, JSON and partly filled blocks


def input_bytes(spec: ModelSpec, tokens: int) -> int:
    """One layer's saved inputs and routes."""
    return tokens * (2 * spec.hidden + 6 * spec.top_k)


def state_bytes(spec: ModelSpec, tokens: int) -> int:
    """The saved hidden states, twice: the next file is written before the last one goes."""
    return 2 * tokens * 4 * spec.hidden


def require_space(needs: list[tuple[Path, int]]) -> None:
    """Folders need not exist yet. Those on one file system share its free space."""
    totals: Counter[int] = Counter()
    for folder, nbytes in needs:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        device = existing.stat().st_dev
        totals[device] += int(nbytes * _MARGIN)
        free = shutil.disk_usage(existing).free
        if totals[device] > free:
            raise LagunaError(
                f"the disk that holds {folder} has {free / GIB:.3g} GiB free, and this needs at "
                f"least {totals[device] / GIB:.3g} GiB; free some, or put the scratch files "
                "elsewhere with --work"
            )
