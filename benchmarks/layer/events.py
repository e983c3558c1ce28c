"""What the measuring process is asked to do, and what it reports as it goes."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.layer.cases import Case


@dataclass(frozen=True)
class Task:
    """One runner on one set of weights: the cases share a shape and, if it matters, a tier."""

    runner: str
    cases: tuple[Case, ...]


@dataclass(frozen=True)
class Step:
    """A variant at one case or, without a variant, the runner's set-up for all of `cases`."""

    runner: str
    cases: tuple[Case, ...]
    variant: str | None = None


@dataclass(frozen=True)
class Machine:
    card: str
    versions: dict[str, str]
    bytes_per_second: float
    flops_per_second: float


@dataclass(frozen=True)
class Floors:
    case: Case
    bytes_us: float
    flops_us: float
    stored_bytes: int  # of the whole layer's experts


@dataclass(frozen=True)
class Started:
    step: Step


@dataclass(frozen=True)
class Timed:
    step: Step
    us: float
    error: float
    workspace_bytes: int | None = None
    resident_bytes: int | None = None


@dataclass(frozen=True)
class Failed:
    step: Step
    reason: str


@dataclass(frozen=True)
class Absent:
    runner: str
    reason: str


@dataclass(frozen=True)
class Finished:
    task: Task


Event = Machine | Floors | Started | Timed | Failed | Absent | Finished
# A runner's variant, or its set-up if the variant is `None`, that killed or hung the process.
Fatal = dict[tuple[str, str | None], str]
