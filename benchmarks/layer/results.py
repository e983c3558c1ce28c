"""The results file of the layer benchmark.

`rows` has one entry for each case. Its `us` is each runner's best time in microseconds, and its
`variants` has every variant's time, error and index in `runs`, or its failure. `workspace_bytes`
leaves the output out, and `resident_bytes` is what PyTorch holds for the prepared experts.
`absent` names the runners that are not installed.
"""

from __future__ import annotations

import json
from dataclasses import asdict, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.layer.cases import Case
from benchmarks.layer.events import Absent, Event, Failed, Floors, Machine, Step, Timed
from benchmarks.provenance import file_stem
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import write_json

Row = dict[str, Any]
SETUP = "set-up"


class Results:
    """Gathers events into the file's contents. With `update`, other timings in it are kept."""

    def __init__(self, folder: Path, commit: str, update: bool = False) -> None:
        self._folder, self._commit, self._update = folder, commit, update
        self._rows: dict[Case, Row] = {}
        self.path: Path | None = None
        self.data: dict[str, Any] = {}

    def add(self, event: Event) -> None:
        if isinstance(event, Machine) and self.path is None:
            self._open(event)
        elif isinstance(event, Floors):
            floors = {"bytes": round(event.bytes_us, 2), "flops": round(event.flops_us, 2)}
            self._row(event.case).update(floors_us=floors, stored_bytes=event.stored_bytes)
        elif isinstance(event, Timed):
            self._record(event.step, {"us": round(event.us, 2), "error": round(event.error, 5)})
            if event.step.runner == "ours":
                self._row(event.step.cases[0]).update(
                    workspace_bytes=event.workspace_bytes, resident_bytes=event.resident_bytes
                )
        elif isinstance(event, Failed):
            self._record(event.step, {"failure": event.reason})
        elif isinstance(event, Absent):
            self.data["absent"][event.runner] = event.reason

    def save(self) -> None:
        if self.path is not None:
            write_json(self.path, self.data)

    def _open(self, machine: Machine) -> None:
        self.path = self._folder / f"{file_stem(machine.card)}.json"
        run = {
            "commit": self._commit,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": machine.versions,
            "bytes_per_second": round(machine.bytes_per_second),
            "flops_per_second": round(machine.flops_per_second),
        }
        self.data = {"card": machine.card, "versions": {}, "commit": "", "absent": {}, "runs": []}
        if self._update and self.path.exists():
            self.data = read_results(self.path, "rows")
        self.data["runs"].append(run)
        self.data |= {"versions": machine.versions, "commit": self._commit}
        self._rows = {case_of(row): row for row in self.data.setdefault("rows", [])}

    def _row(self, case: Case) -> Row:
        if case not in self._rows:
            self._rows[case] = asdict(case) | {"workspace_bytes": None, "us": {}, "variants": {}}
            self.data["rows"].append(self._rows[case])
        return self._rows[case]

    def _record(self, step: Step, outcome: dict[str, Any]) -> None:
        self.data["absent"].pop(step.runner, None)
        for case in step.cases:
            row = self._row(case)
            variants = row["variants"].setdefault(step.runner, {})
            variants.pop(SETUP, None)
            variants[step.variant or SETUP] = outcome | {"run": len(self.data["runs"]) - 1}
            times = [variant["us"] for variant in variants.values() if "us" in variant]
            if times:
                row["us"][step.runner] = min(times)
            else:
                row["us"].pop(step.runner, None)


def read_results(path: Path, *kinds: str) -> dict[str, Any]:
    """`kinds` are the fields that mark each benchmark's file, such as "rows" for the layer's."""
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise LagunaError(f"Cannot read {path}: {error}.") from error
    if not isinstance(data, dict) or "card" not in data or not data.keys() & kinds:
        raise LagunaError(f"{path} is not a results file that has {' or '.join(kinds)}.")
    return data


def case_of(row: Row) -> Case:
    return Case(**{field.name: row[field.name] for field in fields(Case)})


def failures(row: Row, runner: str) -> dict[str, str]:
    variants = row["variants"].get(runner, {})
    return {name: variant["failure"] for name, variant in variants.items() if "failure" in variant}


def series(data: dict[str, Any]) -> dict[tuple[str, int, str, str], list[Row]]:
    """The rows of each (model, TP size, tier, routing), by rising token count."""
    groups: dict[tuple[str, int, str, str], list[Row]] = {}
    for row in data["rows"]:
        groups.setdefault((row["model"], row["tp"], row["tier"], row["routing"]), []).append(row)
    return {key: sorted(rows, key=lambda row: row["tokens"]) for key, rows in groups.items()}


def best_nvfp4(row: Row) -> float | None:
    return min(
        (row["us"][name] for name in ("marlin", "humming") if name in row["us"]), default=None
    )


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None
