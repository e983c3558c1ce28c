"""Progress with the time left: a bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

_COUNTS = "{n:.0f}/{total:.0f} {unit}s [{elapsed} so far, {remaining} left]"
_SECONDS_A_LINE = 10


class _Lines(tqdm):
    _shown = ""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and (line := str(self)) != self._shown:
            self._shown = line
            print(line, file=self.fp, flush=True)

    def clear(self, nolock: bool = False) -> None:
        """A line stays. tqdm would erase it with cursor codes, for a message or another bar."""

    def close(self) -> None:
        if not self.disable:
            self.display()
        super().close()


class DownloadLines(_Lines):
    """In the place of the hub client's bars, which it redraws for every file."""

    _shown_at = 0.0

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        look = {"bar_format": "{desc}: {n_fmt}/{total_fmt} [{elapsed} so far]", "leave": False}
        super().__init__(*arguments, **settings | look)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        elapsed = self.format_dict["elapsed"]
        if msg is None and elapsed >= self._shown_at + _SECONDS_A_LINE:
            self._shown_at = elapsed
            super().display(msg, pos)

    def close(self) -> None:
        """Silent, since the client leaves some bars for the interpreter to close at its exit."""
        tqdm.close(self)


def progress(stage: str, total: int, unit: str, done: int = 0, steps_a_unit: int = 1) -> tqdm[Any]:
    """The estimate averages over the whole run, since work finishes in large steps."""
    on_terminal = sys.stderr.isatty()
    look = "{l_bar}{bar}| " if on_terminal else "{desc}: {percentage:.0f}%, "
    bar = (tqdm if on_terminal else _Lines)(
        desc=stage,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=1 / steps_a_unit if steps_a_unit > 1 else False,
        bar_format=look + _COUNTS,
        smoothing=0,
        mininterval=0.1 if on_terminal else _SECONDS_A_LINE,
        leave=on_terminal,
        disable=done == total,
    )
    bar.initial = done / steps_a_unit  # tqdm scales every count but this, which spoils its rate
    return bar
