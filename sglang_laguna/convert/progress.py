"""Progress bars with the time left."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

_FORMAT = "{l_bar}{bar}| {n:.0f}/{total:.0f} {unit}s [{elapsed} so far, {remaining} left]"


def progress(stage: str, total: int, unit: str, done: int = 0, steps_a_unit: int = 1) -> tqdm[Any]:
    """A bar whose estimate averages over the whole run, since work finishes in large steps."""
    return tqdm(
        desc=stage,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=1 / steps_a_unit if steps_a_unit > 1 else False,
        bar_format=_FORMAT,
        smoothing=0,
        mininterval=0.1 if sys.stderr.isatty() else 10,
        disable=done == total,
    )
