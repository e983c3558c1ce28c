"""Progress bars with the time left."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm


def progress(stage: str, total: int, unit: str, done: int = 0) -> tqdm[Any]:
    """A bar whose estimate averages over the whole run, since work finishes in large steps."""
    return tqdm(
        desc=stage,
        total=total,
        initial=done,
        unit=unit,
        smoothing=0,
        mininterval=0.1 if sys.stderr.isatty() else 10,
        disable=done == total,
    )
