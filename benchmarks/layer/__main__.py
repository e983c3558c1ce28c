"""Time one MoE layer, ours and its peers side by side on the same routes."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

from benchmarks.layer.cases import (
    MODELS,
    ROUTINGS,
    TIERS,
    TP_SIZES,
    Case,
    select_cases,
    tier_name,
    usual_cases,
)
from benchmarks.layer.events import Absent, Event, Failed, Fatal, Finished, Task, Timed
from benchmarks.layer.results import Results
from benchmarks.layer.runners import DEFAULT_RUNNERS, RUNNERS
from benchmarks.layer.supervisor import supervise
from benchmarks.provenance import RESULTS, commit_to_record
from benchmarks.report.tables import layer_tables
from sglang_laguna.errors import LagunaError

_SAVE_INTERVAL = 1.0


def plan_tasks(cases: Sequence[Case], runners: Sequence[str]) -> list[Task]:
    """A runner whose weights are the same in every tier gets one task for all of them."""
    tasks = []
    for _, group in groupby(cases, lambda case: (case.model, case.tp)):
        alike = list(group)
        for name in dict.fromkeys(runners):
            runner = RUNNERS[name]
            chosen = filter(runner.takes, alike)
            by_weights = groupby(chosen, lambda case: runner.hybrid and case.tier)  # noqa: B023
            tasks += [Task(name, tuple(same)) for _, same in by_weights]
    return tasks


def measure(tasks: Sequence[Task], fatal: Fatal, emit: Callable[[Event], None]) -> None:
    # Imported here because the supervising process must stay clear of CUDA.
    from benchmarks.layer.harness import Harness
    from sglang_laguna.bench.gpu import Gpu

    gpu = Gpu()
    if gpu.device.type == "cuda":
        from benchmarks.layer.libraries import compile_ahead

        compile_ahead(tasks)
    Harness(gpu, emit, fatal).run(tasks)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.tokens and min(args.tokens) < 1:
        parser.error("--tokens must be at least 1")
    commit = commit_to_record(parser, args.commit)
    if args.models or args.tp:
        models, tp_sizes = args.models or list(MODELS), args.tp or TP_SIZES
        cases = select_cases(models, args.tiers, tp_sizes, args.routings, args.tokens)
    else:
        cases = usual_cases(args.tiers, args.routings, args.tokens)
    tasks = plan_tasks(cases, [*args.runners, *["deterministic"] * args.deterministic])
    if not tasks:
        parser.error("none of these runners takes any of these cases")

    results = Results(args.out, commit, args.update)
    failed, began, saved = False, time.monotonic(), 0.0
    try:
        for event in supervise(measure, tasks, args.patience):
            results.add(event)
            failed |= isinstance(event, Failed)
            now = time.monotonic()
            if line := _describe(event):
                print(f"{now - began:5.0f} s  {line}", file=sys.stderr, flush=True)
            if isinstance(event, Finished) or now - saved > _SAVE_INTERVAL:
                results.save()
                saved = now
    except LagunaError as error:
        print(error, file=sys.stderr)
        return 1
    finally:
        results.save()
    print(f"{layer_tables(results.data)}\nWrote {results.path}")
    return int(failed)


def _describe(event: Event) -> str | None:
    if isinstance(event, Absent):
        return f"{event.runner} is absent: {event.reason}"
    if not isinstance(event, Timed | Failed):
        return None
    step = event.step
    where = f"{step.cases[0]}: {step.runner} ({step.variant or 'set-up'})"
    if isinstance(event, Failed):
        return f"{where} FAILED: {event.reason}"
    return f"{where} {event.us:.1f} us, error {event.error:.1e}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layer", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, type=str.lower)
    add("--tiers", nargs="+", choices=TIERS, default=list(TIERS), type=tier_name)
    add("--tp", nargs="+", choices=TP_SIZES, type=int)
    add("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    add("--tokens", nargs="+", type=int, help="default: all for whole Laguna-S, else a few")
    add("--runners", nargs="+", choices=RUNNERS, default=DEFAULT_RUNNERS)
    add("--deterministic", action="store_true", help="also time ours in deterministic mode")
    add("--out", type=Path, default=RESULTS, help="the folder for <card>.json")
    add("--update", action="store_true", help="keep the file's other timings")
    add("--commit", help="the code's commit, where git cannot tell")
    add("--patience", type=float, default=900, help="seconds until a silent step counts as hung")
    return parser


if __name__ == "__main__":
    sys.exit(main())
