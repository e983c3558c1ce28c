"""Print results files as Markdown, and judge them. Exits 1 unless every target is met."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.bars import (
    Verdict,
    build_verdicts,
    layer_verdicts,
    low_latency_verdicts,
)
from benchmarks.layer.results import read_results
from benchmarks.model_bars import linear_verdicts, serve_verdicts
from benchmarks.offload.bars import offload_verdicts
from benchmarks.report.model_tables import linear_tables, serve_table
from benchmarks.report.tables import build_line, layer_tables, low_latency_table, markdown
from sglang_laguna.errors import LagunaError

# By the field that marks a kind of file: its figures, and its verdicts.
_KINDS = {
    "rows": (layer_tables, layer_verdicts),
    "servers": (serve_table, serve_verdicts),
    "low_latency": (low_latency_table, low_latency_verdicts),
    "seconds": (build_line, build_verdicts),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the benchmarks' results")
    parser.add_argument("--targets-only", action="store_true", help="leave the figures out")
    args = parser.parse_args(argv)
    verdicts = []
    for path in args.files:
        try:
            data = read_results(path, *_KINDS)
        except LagunaError as error:
            parser.error(str(error))
        describe, judge = next(_KINDS[field] for field in _KINDS if field in data)
        if any("bits" in row for row in data.get("rows", ())):
            describe, judge = linear_tables, linear_verdicts
        if "limit_bytes" in data:
            judge = offload_verdicts
        if not args.targets_only:
            print(describe(data))
        verdicts += judge(data)
    header = ["Target", "Must", "Goal", "Figure", "Worst point", "Points", "Status"]
    print(markdown(header, map(_cells, verdicts)))
    for verdict in verdicts:
        if verdict.status == "missed" and not verdict.averaged:
            places = "; ".join(
                f"{place} ({value:.2f})"
                for place, value in verdict.measured.items()
                if not verdict.passes(value, verdict.limit)
            )
            print(f"- {verdict.title}, missed at: {places}")
    return int(any(verdict.status != "met" for verdict in verdicts))


def _cells(verdict: Verdict) -> list[str]:
    goal, figure, worst = verdict.goal, verdict.figure, verdict.worst
    at_goal = goal is not None and figure is not None and verdict.passes(figure, goal)
    return [
        verdict.title,
        f"{'≥' if verdict.at_least else '≤'} {verdict.limit:g}",
        "-" if goal is None else f"{goal:g}",
        "-" if figure is None else f"{figure:.3f}",
        "-" if worst is None else f"{verdict.measured[worst]:.2f} at {worst}",
        f"{len(verdict.measured)} of {len(verdict.values)}",
        "met, goal too" if at_goal and verdict.status == "met" else verdict.status,
    ]


if __name__ == "__main__":
    sys.exit(main())
