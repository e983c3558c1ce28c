"""Print results files as Markdown, and judge them. Exits 1 unless every target is met."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.bars import Verdict, layer_verdicts, serve_verdicts
from benchmarks.results import read_results
from benchmarks.tables import layer_tables, markdown, serve_table
from sglang_laguna.errors import LagunaError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="layer or serving results")
    parser.add_argument("--targets-only", action="store_true", help="leave the figures out")
    args = parser.parse_args(argv)
    verdicts = []
    for path in args.files:
        try:
            data = read_results(path, "rows", "servers")
        except LagunaError as error:
            parser.error(str(error))
        is_layer = "rows" in data
        if not args.targets_only:
            print(layer_tables(data) if is_layer else serve_table(data))
        verdicts += layer_verdicts(data) if is_layer else serve_verdicts(data)
    header = ["Target", "Must", "Goal", "Worst", "At", "Points at target", "At goal", "Status"]
    print(markdown(header, map(_cells, verdicts)))
    for verdict in verdicts:
        if missed := verdict.misses(verdict.limit):
            places = "; ".join(f"{place} ({verdict.measured[place]:.2f})" for place in missed)
            print(f"- {verdict.title}, missed at: {places}")
    return int(any(verdict.status != "met" for verdict in verdicts))


def _cells(verdict: Verdict) -> list[str]:
    def passing(limit: float) -> str:
        return f"{len(verdict.measured) - len(verdict.misses(limit))} of {len(verdict.values)}"

    goal, worst = verdict.goal, verdict.worst
    return [
        verdict.title,
        f"{'≥' if verdict.at_least else '≤'} {verdict.limit:g}",
        "-" if goal is None else f"{goal:g}",
        "-" if worst is None else f"{verdict.measured[worst]:.2f}",
        worst or "-",
        passing(verdict.limit),
        "-" if goal is None else passing(goal),
        verdict.status,
    ]


if __name__ == "__main__":
    sys.exit(main())
