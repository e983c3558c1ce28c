"""Checking, before any work, that what remains to be written will fit."""

from __future__ import annotations

import shutil
from collections import Counter
from pathlib import Path

from sglang_laguna.errors import LagunaError
from sglang_laguna.units import GIB

_MARGIN = 1.02  # headers, JSON and partly filled blocks


def in_gib(nbytes: float) -> str:
    return f"{nbytes / GIB:,.0f} GiB" if nbytes >= 100 * GIB else f"{nbytes / GIB:.3g} GiB"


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
                f"the disk that holds {folder} has {in_gib(free)} free, and this needs at "
                f"least {in_gib(totals[device])}; free some, or put the scratch files "
                "elsewhere with --work"
            )
