"""Timing another checkout beside this one, by running its own layer benchmark."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.cases import HEADLINE, PLANNED_ROWS, PUBLISHED_TIERS, Case
from benchmarks.events import Event, Failed, Step, Timed
from benchmarks.provenance import current_commit
from benchmarks.results import case_of, read_results
from sglang_laguna.errors import LagunaError

RUNNER = "baseline"


class Checkout:
    def __init__(self, folder: Path, cases: Sequence[Case]) -> None:
        self._folder = folder.expanduser().resolve()
        # Python would quietly take a missing package from the installed code.
        for needed in ("benchmarks/layer.py", "sglang_laguna/__init__.py"):
            if not (self._folder / needed).is_file():
                raise LagunaError(f"{folder} is not a whole checkout: it has no {needed}.")
        # Every release measures these, on the same seeded routes.
        self._cases = [
            case
            for case in cases
            if case.is_headline and case.tier in PUBLISHED_TIERS and case.tokens <= PLANNED_ROWS
        ]
        if not self._cases:
            tiers = " or ".join(PUBLISHED_TIERS)
            raise LagunaError(f"Checkouts are compared on whole Laguna-S in {tiers}: choose one.")
        # In a plain copy, git would describe whichever repository lies round it.
        described = (self._folder / ".git").exists() and current_commit(self._folder)
        self.commit = described or self._folder.name

    def measure(self, patience: float) -> Iterator[Event]:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "benchmarks.layer", *self._selection(), "--out", out]
            command += ["--commit", self.commit, "--patience", str(patience)]
            paths = filter(None, [str(self._folder), os.environ.get("PYTHONPATH")])
            env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
            done = subprocess.run(
                command, cwd=self._folder, env=env, capture_output=True, text=True
            )
            if (path := next(Path(out).glob("*.json"), None)) is None:
                raise LagunaError(f"The benchmark in {self._folder} failed:\n{done.stderr[-2000:]}")
            rows = {case_of(row): row for row in read_results(path, "rows")["rows"]}
        for case in self._cases:
            variants = rows.get(case, {}).get("variants", {}).get("ours")
            for name, outcome in (variants or {None: {"failure": "its run ended early"}}).items():
                step = Step(RUNNER, (case,), name)
                if "failure" in outcome:
                    yield Failed(step, outcome["failure"])
                else:
                    yield Timed(step, outcome["us"], outcome["error"])

    def _selection(self) -> list[str]:
        model, tp = HEADLINE
        flags = ["--runners", "ours", "--models", model, "--tp", str(tp)]
        for flag, field in (("--tiers", "tier"), ("--routings", "routing"), ("--tokens", "tokens")):
            flags += [flag, *dict.fromkeys(str(getattr(case, field)) for case in self._cases)]
        return flags
