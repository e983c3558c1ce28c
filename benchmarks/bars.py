"""The project's speed and memory targets, judged from results files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from benchmarks.cases import (
    ALL_TOKENS,
    MODELS,
    OVERSIZED_ROWS,
    PLANNED_ROWS,
    ROUTINGS,
    TIERS,
    TP_SIZES,
    Case,
    select_cases,
)
from benchmarks.results import case_of, failures, series

_DECODE = [tokens for tokens in ALL_TOKENS if tokens <= 256]
_PREFILL = [tokens for tokens in ALL_TOKENS if tokens > 256]
_MIB = 2**20
# More bandwidth on the same processor favours NVFP4, so an H200 is held to the H100's times.
_H100_LIMITS_US = {
    "TR3": {1: 48, 4: 114, 16: 318, 64: 599, 256: 728},
    "TR2": {1: 48, 4: 101, 16: 310, 64: 599, 256: 728},
}
# Twice the rows take between one and two times as long; beyond this margin it is a cliff.
_CLIFF = 1.15


class NotMeasured(Exception):
    pass


@dataclass(frozen=True)
class Verdict:
    """A bar's values at each place where it applies; `None` where they were not measured."""

    title: str
    values: dict[str, float | None]
    limit: float
    goal: float | None = None
    at_least: bool = False

    @property
    def measured(self) -> dict[str, float]:
        return {place: value for place, value in self.values.items() if value is not None}

    @property
    def worst(self) -> str | None:
        choose = min if self.at_least else max
        return choose(self.measured, key=self.measured.__getitem__, default=None)

    def misses(self, limit: float) -> list[str]:
        sign = -1 if self.at_least else 1
        return [place for place, value in self.measured.items() if sign * value > sign * limit]

    @property
    def status(self) -> str:
        if self.misses(self.limit):
            return "missed"
        return "met" if self.values and len(self.measured) == len(self.values) else "incomplete"


class _Figures:
    def __init__(self, data: dict[str, Any]) -> None:
        self._rows = {case_of(row): row for row in data["rows"]}
        self._earlier = {
            case_of(row): case_of(before)
            for rows in series(data).values()
            for before, row in pairwise(rows)
        }

    def us(self, case: Case, runner: str) -> float:
        """A runner with a failed variant may not have been seen at its best."""
        row = self._rows.get(case)
        if row is None or runner not in row["us"] or failures(row, runner):
            raise NotMeasured
        return float(row["us"][runner])

    def speedup(self, runner: str) -> Callable[[Case], float]:
        return lambda case: self.us(case, "best_hybrid_parts") / self.us(case, runner)

    def over_nvfp4(self, case: Case) -> float:
        return self.us(case, "ours") / min(self.us(case, "marlin"), self.us(case, "humming"))

    def growth(self, case: Case) -> float:
        """How much slower than the count before a row is, or how much quicker the whole batch."""
        if (before := self._earlier.get(case)) is None:
            raise NotMeasured
        step = self.us(case, "ours") / self.us(before, "ours")
        return max(step * before.tokens / case.tokens, 1 / step)

    def workspace_mib(self, case: Case) -> float:
        if (size := self._rows.get(case, {}).get("workspace_bytes")) is None:
            raise NotMeasured
        return float(size / _MIB)


def layer_verdicts(data: dict[str, Any]) -> list[Verdict]:
    figures = _Figures(data)
    us, ours, portable = figures.us, figures.speedup("ours"), figures.speedup("portable")
    decode, prefill = _headline(_DECODE, ["uniform"]), _headline(_PREFILL)
    usual = select_cases(list(MODELS), list(TIERS), TP_SIZES, ROUTINGS, None)
    others = [case for case in usual if not case.is_headline] + _headline(_DECODE, ["skewed"])
    steps = [case for case in usual if 1 < case.tokens <= PLANNED_ROWS]

    def bar(
        title: str, cases: Sequence[Case], value: Callable[[Case], float], **limits: Any
    ) -> Verdict:
        return Verdict(title, {str(case): _try(value, case) for case in cases}, **limits)

    if "H200" in data["card"]:
        nvfp4 = bar(
            "Decode: time over the H100's limit",
            [case for case in decode if case.tokens in _H100_LIMITS_US[case.tier]],
            lambda case: us(case, "ours") / _H100_LIMITS_US[case.tier][case.tokens],
            limit=1,
        )
    else:
        nvfp4 = bar("Decode: time over best NVFP4", decode, figures.over_nvfp4, limit=1.25, goal=1)
    over_parts = "speed over best hybrid parts"
    return [
        bar(f"Decode: {over_parts}", decode, ours, limit=2, goal=3, at_least=True),
        bar(f"Decode, portable: {over_parts}", decode, portable, limit=2, goal=3, at_least=True),
        nvfp4,
        bar(f"Laguna-XS, TP2, skewed decode: {over_parts}", others, ours, limit=1, at_least=True),
        bar("No cliff between neighbouring counts", steps, figures.growth, limit=_CLIFF),
        bar(f"Prefill: {over_parts}", prefill, ours, limit=2, goal=3, at_least=True),
        bar(
            "Prefill, 512 to 2048 rows: time over best NVFP4",
            _headline([512, 1024, 2048]), figures.over_nvfp4, limit=1.5, goal=1,
        ),
        bar(
            "Prefill, 4096 and 8192 rows: time over best NVFP4",
            _headline([4096, 8192]), figures.over_nvfp4, limit=1.3, goal=1,
        ),
        bar(f"Prefill, portable: {over_parts}", prefill, portable, limit=1.3, at_least=True),
        bar(
            "Prefill, portable: time over Marlin",
            prefill, lambda case: us(case, "portable") / us(case, "marlin"), limit=1.5, goal=1,
        ),
        bar("Workspace at 256 rows, MiB", _headline([256]), figures.workspace_mib, limit=128),
        bar(
            "Workspace at 8192 and 81920 rows, MiB",
            _headline([PLANNED_ROWS, OVERSIZED_ROWS]), figures.workspace_mib, limit=1024, goal=512,
        ),
        bar(
            "Time at 81920 rows over that at 8192",
            _headline([OVERSIZED_ROWS]),
            lambda case: us(case, "ours") / us(replace(case, tokens=PLANNED_ROWS), "ours"),
            limit=11,
        ),
    ]  # fmt: skip


def serve_verdicts(data: dict[str, Any]) -> list[Verdict]:
    stock, ours = (
        data["servers"].get(name, {}).get("tokens_per_second", {}) for name in ("stock", "ours")
    )
    values = {
        f"concurrency {level}": ours[level] / stock[level] if level in ours.keys() & stock else None
        for level in map(str, data["workload"]["concurrency"])
    }
    return [Verdict("Serving: decode rate over stock NVFP4", values, 0.85, 1, at_least=True)]


def _headline(tokens: list[int], routings: Sequence[str] = ROUTINGS) -> list[Case]:
    return select_cases(["laguna-s"], list(TIERS), [1], routings, tokens)


def _try(value: Callable[[Case], float], case: Case) -> float | None:
    try:
        return value(case)
    except NotMeasured:
        return None
