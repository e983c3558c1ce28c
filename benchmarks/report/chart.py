"""Draw the README's chart from a results file of the layer benchmark."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.layer.cases import HEADLINE, PLANNED_ROWS, ROUTINGS, TIERS, tier_name
from benchmarks.layer.results import Row, best_nvfp4, read_results, series
from sglang_laguna.errors import LagunaError

_LINES: dict[str, dict[str, Any]] = {
    "best_hybrid_parts": {"label": "Best hybrid from existing parts", "color": "#999999"},
    "exllamav3": {"label": "exllamav3", "color": "#E69F00"},
    "nvfp4": {"label": "All NVFP4 (best of Marlin, Humming)", "color": "#009E73"},
    "ours": {"label": "sglang-laguna", "color": "#0072B2", "linewidth": 2.6, "marker": "o"},
    "int8": {"label": "sglang-laguna, int8 prefill", "color": "#56B4E9", "marker": "s"},
    "floor": {"label": "Floor (bytes or FLOPs)", "color": "black", "linestyle": ":"},
}
_PANELS = ("paired", "mixed", "K3-mul1")


def draw(data: dict[str, Any], routing: str, tiers: Sequence[str] = _PANELS) -> Figure:
    groups = series(data)
    keys = {tier: (*HEADLINE, tier, routing) for tier in tiers}
    panels = {tier: groups[key] for tier, key in keys.items() if key in groups}
    if not panels:
        raise LagunaError(f"The file has no rows for whole Laguna-S with {routing} routing.")
    figure = Figure(figsize=(max(4 * len(panels), 8), 4.4), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for panel, (tier, rows) in zip(axes, panels.items(), strict=True):
        _draw_panel(panel, [row for row in rows if row["tokens"] <= PLANNED_ROWS])
        panel.set_title(f"{tier}: {TIERS[tier].summary}", fontsize=10)
    axes[0].set_ylabel("Microseconds (lower is better)")
    figure.suptitle(f"One Laguna-S MoE layer on {data['card']}, {routing} routing")
    lines = {str(line.get_label()): line for panel in axes for line in panel.lines}
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=3, frameon=False, fontsize=9
    )
    return figure


def _draw_panel(panel: Axes, rows: list[Row]) -> None:
    times = {row["tokens"]: _times(row) for row in rows}
    for name, style in _LINES.items():
        if points := {tokens: us[name] for tokens, us in times.items() if us.get(name)}:
            panel.plot(list(points), list(points.values()), markersize=3.5, **style)
    panel.set(xscale="log", yscale="log", xlabel="Tokens")
    panel.xaxis.set_major_locator(LogLocator(base=4))
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter("{x:,.0f}")
        axis.set_minor_formatter(NullFormatter())
    panel.tick_params(axis="x", which="minor", bottom=False)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


def _times(row: Row) -> dict[str, Any]:
    floor = max(row.get("floors_us", {}).values(), default=None)
    return {**row["us"], "nvfp4": best_nvfp4(row), "floor": floor}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/layer-time.svg"))
    parser.add_argument("--routing", choices=ROUTINGS, default="uniform")
    parser.add_argument("--tiers", nargs="+", choices=TIERS, default=_PANELS, type=tier_name)
    args = parser.parse_args(argv)
    try:
        figure = draw(read_results(args.results, "rows"), args.routing, args.tiers)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        # Without a date and random ids, the same results give the same file.
        with rc_context({"svg.hashsalt": "laguna"}):
            undated = {"Date": None} if args.out.suffix == ".svg" else None
            figure.savefig(args.out, dpi=150, metadata=undated)
    except (LagunaError, OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
