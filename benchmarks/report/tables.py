"""Results as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.layer.cases import LOW_LATENCY_WIRES
from benchmarks.layer.results import Row, best_nvfp4, case_of, failures, ratio, series
from benchmarks.layer.runners import RUNNERS
from sglang_laguna.units import MIB

_MISSING = "-"


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines)) + "\n"


def layer_tables(data: dict[str, Any]) -> str:
    blocks = [f"{data['card']}, microseconds a layer.\n", *map(_describe_run, data["runs"])]
    for (model, tp, tier, routing), rows in series(data).items():
        shard = f", one rank of TP{tp}" if tp > 1 else ""
        blocks += [f"**{model}{shard}, {tier}, {routing} routing**\n", _table(rows)]
    notes = [f"- {runner} is absent: {reason}.\n" for runner, reason in data["absent"].items()]
    notes += [
        f"- {runner} ({variant}) failed at {case_of(row)}: {reason}.\n"
        for row in data["rows"]
        for runner in row["variants"]
        for variant, reason in failures(row, runner).items()
    ]
    return "\n".join([*blocks, "".join(notes)]).rstrip() + "\n"


def low_latency_table(data: dict[str, Any]) -> str:
    rows = data["low_latency"]
    lines = [["Standard", *(number(row["us"]["standard"], 1) for row in rows)]]
    for wire in LOW_LATENCY_WIRES:
        times = [(row["us"][wire], row["us"]["standard"]) for row in rows]
        cells = (f"{ours:.1f} ({ours / standard:.2f})" for ours, standard in times)
        lines.append([f"Low latency, {wire} wire", *cells])
    title = (
        f"{data['card']}, microseconds for an EP8 rank's share of Laguna-S in mixed. "
        f"Commit {data['commit']}; {version_list(data['versions'])}.\n\n"
    )
    return title + markdown(["Tokens a rank", *(str(row["tokens"]) for row in rows)], lines)


def build_line(data: dict[str, Any]) -> str:
    return (
        f"{data['card']}: a cold build for {', '.join(data['encodings'])} took "
        f"{data['seconds']:.0f} s on {data['cores']} cores. Commit {data['commit']}.\n"
    )


def _table(rows: list[Row]) -> str:
    lines = [
        [runner.title, *(_time_cell(row, name) for row in rows)]
        for name, runner in RUNNERS.items()
        if any(name in row["variants"] for row in rows)
    ]
    for title, key in (("Byte floor", "bytes"), ("FLOP floor", "flops")):
        lines.append([title, *(_us(row.get("floors_us", {}).get(key)) for row in rows)])

    def times(runner: str) -> list[float | None]:
        return [row["us"].get(runner) for row in rows]

    ours, nvfp4 = times("ours"), list(map(best_nvfp4, rows))
    derived = {
        "Ours / best NVFP4": list(map(ratio, ours, nvfp4)),
        "int8 / best NVFP4": list(map(ratio, times("int8"), nvfp4)),
        "Portable / Marlin": list(map(ratio, times("portable"), times("marlin"))),
        "Portable int8 / Marlin": list(map(ratio, times("portable_int8"), times("marlin"))),
        "100 KB / portable": list(map(ratio, times("portable_100kb"), times("portable"))),
        "Ours / exllamav3": list(map(ratio, ours, times("exllamav3"))),
        "Ours / best hybrid parts": list(map(ratio, ours, times("best_hybrid_parts"))),
        "Workspace, MiB": [ratio(row["workspace_bytes"], MIB) for row in rows],
    }
    for title, values in derived.items():
        if any(value is not None for value in values):
            lines.append([title, *(number(value, 1 if "MiB" in title else 2) for value in values)])
    return markdown(["Tokens", *(str(row["tokens"]) for row in rows)], lines)


def _time_cell(row: Row, runner: str) -> str:
    if runner not in row["us"] and failures(row, runner):
        return "failed"
    return _us(row["us"].get(runner))


def _describe_run(run: dict[str, Any]) -> str:
    bandwidth, flops = run["bytes_per_second"] / 1e12, run["flops_per_second"] / 1e12
    floors = f"floors from {bandwidth:.2f} TB/s and {flops:.0f} TFLOP/s"
    return f"Commit {run['commit']}; {version_list(run['versions'])}; {floors}.\n"


def version_list(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _us(value: float | None) -> str:
    return number(value, 1 if value is not None and value < 10 else 0)


def number(value: float | None, digits: int) -> str:
    return _MISSING if value is None else f"{value:.{digits}f}"
