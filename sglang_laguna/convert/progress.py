"""Progress bars with the time left."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

_ROUNDING = 1e-6  # thirds of an expert may add up to a hair over the total
_FORMAT = "{l_bar}{bar}| {n:.0f}/{total:.0f} {unit}s [{elapsed} so far, {remaining} left]"


def progress(stage: str, total: int, unit: str, done: float = 0) -> tqdm[Any]:
    """A bar whose estimate averages over the whole run, since work finishes in large steps."""
    return tqdm(
        desc=stage,
        total=total + _ROUNDING,
        initial=done,
        unit=unit,
        bar_format=_FORMAT,
        smoothing=0,
        mininterval=0.1 if sys.stderr.isatty() else 10,
        disable=done == total,
    )
