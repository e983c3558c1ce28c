"""One layer's cache, as `kernels/offload/binding.cc` takes it by name."""

from __future__ import annotations

from dataclasses import dataclass
from math import log2
from typing import NamedTuple

import torch

# With these, a score fits the 20 bits that the kernels have for it.
USE_SCORE, _MOST_DECAY_SHIFT = 4095, 8
_REMEMBERED_USES = 8


def decay_shift_for(experts: int, top_k: int) -> int:
    """So that a score covers the steps in which a lone request uses the mean expert a few times."""
    return min(round(log2(_REMEMBERED_USES * experts / top_k)), _MOST_DECAY_SHIFT)


class Totals(NamedTuple):
    """Hits and misses count an expert once a step, and leave out the steps that stream."""

    hits: int
    misses: int
    fetched_bytes: int


@dataclass(frozen=True)
class CacheState:
    sizes: torch.Tensor  # int32 [expert]: 0 if the layer lacks it
    homes: torch.Tensor  # int64 [expert]: its address on the host; 0 if it never leaves the card
    places: torch.Tensor  # int64 [expert]: its address on the card; 0 if it is absent
    scores: torch.Tensor  # int32 [expert]: its uses, the recent ones counting most
    addresses: torch.Tensor  # int64 [expert]: where `offsets` say that it is
    entries: torch.Tensor  # int32 [expert, (first, end)], of `offsets`
    offsets: torch.Tensor  # int64: both tiers'
    transfers: torch.Tensor  # int64 [expert, (source, target, bytes)]: scratch
    transfer_count: torch.Tensor  # int32 [1]: scratch
    totals: torch.Tensor  # int64: the `Totals` of all layers
    host_totals: int  # the address of a copy of those to keep up, or 0
    staging: int  # the address of this layer's staging buffer
    decay_shift: int  # each step takes 2^-this off every score
    use_score: int = USE_SCORE
