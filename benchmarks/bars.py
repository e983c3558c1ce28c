"""The project's speed and memory targets, judged from results files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from statistics import geometric_mean
from typing import Any

from benchmarks.layer.cases import (
    ALL_TOKENS,
    CONVERTED_TIERS,
    FEW_TOKENS,
    HEADLINE,
    LOW_LATENCY_TOKENS,
    LOW_LATENCY_WIRES,
    OTHER_SHAPES,
    PLANNED_ROWS,
    TIERS,
    Case,
    usual_cases,
)
from benchmarks.layer.results import case_of, failures, series
from sglang_laguna.units import MIB

_PEERS = {
    "best NVFP4": ("marlin", "humming"),
    "Marlin": ("marlin",),
    "exllamav3": ("exllamav3",),
    "portable": ("portable",),
}
# Tier, runner, peer, the first and last row count, the limit and the goal.
_SPEED_BARS = (
    ("paired", "ours", "best NVFP4", 1, 128, 0.75, 0.58),
    ("paired", "ours", "best NVFP4", 256, 1024, 0.9, 0.7),
    ("paired", "ours", "best NVFP4", 2048, 8192, 0.94, 0.8),
    ("paired", "int8", "best NVFP4", 4096, 8192, 0.7, 0.55),
    ("paired", "portable", "Marlin", 2048, 8192, 0.75, 0.6),
    ("paired", "portable_int8", "Marlin", 4096, 8192, 0.6, 0.4),
    ("paired", "portable_100kb", "portable", 16, 64, 1.4, 1.15),
    ("mixed", "ours", "best NVFP4", 1, 8192, 1.0, 0.9),
    ("mixed", "int8", "best NVFP4", 4096, 8192, 0.75, 0.55),
    ("mixed", "portable", "Marlin", 2048, 8192, 0.75, 0.6),
    ("mixed", "portable_int8", "Marlin", 4096, 8192, 0.6, 0.4),
    ("K3-mul1", "ours", "best NVFP4", 1, 4, 0.78, 0.65),
    ("K3-mul1", "portable_100kb", "portable", 16, 64, 1.4, 1.15),
    ("K3-mul1", "ours", "best NVFP4", 1, 8192, 1.0, None),
    ("K4-mcg", "ours", "best NVFP4", 1, 8192, 1.03, None),
    ("TR3", "ours", "best NVFP4", 1, 8192, 1.05, None),
    ("TR2", "ours", "best NVFP4", 1, 8192, 0.94, None),
    ("K3-mul1", "ours", "exllamav3", 1, 8192, 0.5, 0.33),
    ("K4-mcg", "ours", "exllamav3", 1, 8192, 0.5, 0.33),
)
# Limits that differ on an H100, by tier, runner and first row count.
_H100_LIMITS = {("paired", "ours", 1): 0.8}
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
    averaged: bool = False  # the geometric mean is judged, not each value

    @property
    def measured(self) -> dict[str, float]:
        return {place: value for place, value in self.values.items() if value is not None}

    @property
    def worst(self) -> str | None:
        choose = min if self.at_least else max
        return choose(self.measured, key=self.measured.__getitem__, default=None)

    @property
    def figure(self) -> float | None:
        if self.worst is None:
            return None
        return (
            geometric_mean(self.measured.values()) if self.averaged else self.measured[self.worst]
        )

    def passes(self, value: float, limit: float) -> bool:
        return value >= limit if self.at_least else value <= limit

    @property
    def status(self) -> str:
        figure, whole = self.figure, len(self.measured) == len(self.values)
        if figure is None:
            return "not measured"
        if self.averaged and not whole:
            return "incomplete"
        if not self.passes(figure, self.limit):
            return "missed"
        return "met" if whole else "incomplete"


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

    def over(self, runner: str, peers: Sequence[str]) -> Callable[[Case], float]:
        return lambda case: self.us(case, runner) / min(self.us(case, peer) for peer in peers)

    def over_tr3(self, case: Case) -> float:
        return self.us(case, "ours") / self.us(replace(case, tier="TR3"), "ours")

    def growth(self, case: Case) -> float:
        """How much slower than the count before a row is, or how much quicker the whole batch."""
        if (before := self._earlier.get(case)) is None:
            raise NotMeasured
        step = self.us(case, "ours") / self.us(before, "ours")
        return max(step * before.tokens / case.tokens, 1 / step)

    def workspace_mib(self, case: Case) -> float:
        return self._size(case, "workspace_bytes") / MIB

    def resident_over_stored(self, case: Case) -> float:
        return self._size(case, "resident_bytes") / self._size(case, "stored_bytes")

    def _size(self, case: Case, field: str) -> int:
        if (size := self._rows.get(case, {}).get(field)) is None:
            raise NotMeasured
        return int(size)


def layer_verdicts(data: dict[str, Any]) -> list[Verdict]:
    figures = _Figures(data)
    verdicts: list[Verdict] = []

    def bar(title: str, cases: Sequence[Case], value: Callable[[Case], float], **how: Any) -> None:
        verdicts.append(Verdict(title, {str(case): _try(value, case) for case in cases}, **how))

    for tier, runner, peer, first, last, limit, goal in _SPEED_BARS:
        path = "" if runner == "ours" else f", {runner.replace('_', ' ')}"
        title, value = (
            f"{tier}{path}, {first} to {last} rows, over {peer}",
            figures.over(runner, _PEERS[peer]),
        )
        if "H100" in data["card"]:
            limit = _H100_LIMITS.get((tier, runner, first), limit)
        bar(title, _headline(tier, first, last), value, limit=limit, goal=goal, averaged=True)
    for tier, (model, tp) in product(CONVERTED_TIERS, OTHER_SHAPES):
        cases = [Case(model, tier, tp, "uniform", tokens) for tokens in FEW_TOKENS]
        value = figures.over("ours", _PEERS["best NVFP4"])
        bar(f"{tier}, {model} at TP{tp}, over best NVFP4", cases, value, limit=1.05, averaged=True)
    bar("K3-mul1 over TR3", _headline("K3-mul1"), figures.over_tr3, limit=1.1, averaged=True)

    steps = [case for case in usual_cases() if 1 < case.tokens <= PLANNED_ROWS]
    bar("No cliff between neighbouring counts", steps, figures.growth, limit=_CLIFF)
    for tier in CONVERTED_TIERS:
        title, largest = f"{tier}, workspace for 8192 rows, MiB", _headline(tier, PLANNED_ROWS)
        bar(title, largest, figures.workspace_mib, limit=768, goal=512)
    layers = [case for tier in TIERS for case in _headline(tier, 1, 1)]
    bar("Resident over stored bytes", layers, figures.resident_over_stored, limit=1.03)
    return verdicts


def low_latency_verdicts(data: dict[str, Any]) -> list[Verdict]:
    us = {row["tokens"]: row["us"] for row in data["low_latency"]}
    values = {
        f"{tokens} tokens, {wire}": us[tokens][wire] / us[tokens]["standard"]
        if tokens in us
        else None
        for tokens in LOW_LATENCY_TOKENS
        for wire in LOW_LATENCY_WIRES
    }
    return [Verdict("mixed, an EP8 rank: low latency over the standard format", values, 1.15)]


def build_verdicts(data: dict[str, Any]) -> list[Verdict]:
    return [Verdict("A cold build, seconds", {" ".join(data["encodings"]): data["seconds"]}, 120)]


def _headline(tier: str, first: int = 1, last: int = PLANNED_ROWS) -> list[Case]:
    model, tp = HEADLINE
    return [Case(model, tier, tp, "uniform", rows) for rows in ALL_TOKENS if first <= rows <= last]


def _try(value: Callable[[Case], float], case: Case) -> float | None:
    try:
        return value(case)
    except NotMeasured:
        return None
