"""What the harness asks of an adapter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from benchmarks.layer.cases import Case
from sglang_laguna.bench.workload import Batch

# From the router's ids and weights to the bf16 output. It is called eagerly, then captured.
Call = Callable[[Batch], torch.Tensor]


@dataclass(frozen=True)
class Variant:
    """One way to run a case. The fastest that passes the check is the runner's figure."""

    calls: Sequence[Call]  # one for each copy of the weights
    workspace_bytes: int | None = None
    resident_bytes: int | None = None  # of one copy


class Adapter(Protocol):
    def variants(self, case: Case) -> dict[str, Variant]: ...
