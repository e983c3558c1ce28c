"""What `--cpu-offload-gb` frees on the cards, and takes of the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from sglang_laguna.ops.residency.plan import Sizes, most_freed_bytes, plan_residency
from sglang_laguna.units import GIB


@dataclass(frozen=True)
class Offload:
    """Bytes are the fullest rank's."""

    gib: int
    least_host_bytes: int
    most_host_bytes: int  # with which any expert may be evicted


def most_gib(ranks: Sequence[Sizes]) -> int:
    return min(map(most_freed_bytes, ranks)) // GIB


def offload(ranks: Sequence[Sizes], gib: int) -> Offload:
    """`gib` is at most `most_gib`."""
    plans = list(filter(None, (plan_residency(sizes, gib * GIB, inf) for sizes in ranks)))
    return Offload(gib, max(it.absent_bytes for it in plans), max(it.host_bytes for it in plans))
