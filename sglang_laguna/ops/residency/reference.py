"""The cache's policy in plain Python: the oracle of the kernels' tests, and the CPU path."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from sglang_laguna.ops.residency.state import USE_SCORE, CacheState


@dataclass
class Policy:
    """Keeps the experts that were used most of late. The lists are `CacheState`'s."""

    sizes: Sequence[int]
    homes: Sequence[int]
    places: list[int]
    scores: list[int]
    decay_shift: int

    def misses(self, wanted: Collection[int]) -> list[int]:
        return [expert for expert in sorted(wanted) if not self.places[expert]]

    def step(self, wanted: Collection[int]) -> None:
        """A miss takes the place of the idle expert of its size that scores least, if less."""
        places = self.places
        scores = self.scores = [
            score - (score >> self.decay_shift) + USE_SCORE * (expert in wanted)
            for expert, score in enumerate(self.scores)
        ]
        idle = [
            it for it, home in enumerate(self.homes) if home and places[it] and it not in wanted
        ]
        idle.sort(key=scores.__getitem__)
        for expert in self.misses(wanted):
            victim = next((it for it in idle if self.sizes[it] == self.sizes[expert]), None)
            if victim is not None and scores[victim] < scores[expert]:
                places[expert], places[victim] = places[victim], 0
                idle.remove(victim)


def reference_fetch(
    state: CacheState, ids: torch.Tensor | None, live_routes: torch.Tensor | None, learns: bool
) -> None:
    """Bring the experts that `ids` name, or all, to their places or into the staging buffer."""
    sizes, homes = state.sizes.tolist(), state.homes.tolist()
    wanted = {expert for expert, size in enumerate(sizes) if size}
    if ids is not None:
        wanted &= set(ids.flatten()[: None if live_routes is None else int(live_routes)].tolist())
    policy = Policy(sizes, homes, state.places.tolist(), state.scores.tolist(), state.decay_shift)
    misses, adapts = policy.misses(wanted), learns and ids is not None
    if adapts:
        policy.step(wanted)
    addresses = [place or home for place, home in zip(policy.places, homes, strict=True)]
    staged = state.staging
    for expert in misses:
        if not policy.places[expert]:
            addresses[expert], staged = staged, staged + sizes[expert]
        ctypes.memmove(addresses[expert], homes[expert], sizes[expert])

    distances = (torch.tensor(addresses) - state.addresses).tolist()
    for (first, end), distance in zip(state.entries.tolist(), distances, strict=True):
        state.offsets[first:end] += distance
    state.addresses.copy_(torch.tensor(addresses))
    state.places.copy_(torch.tensor(policy.places))
    state.scores.copy_(torch.tensor(policy.scores))
    if learns:
        counts = (len(wanted) - len(misses), len(misses)) if adapts else (0, 0)
        state.totals.add_(torch.tensor([*counts, sum(sizes[expert] for expert in misses)]))
        if state.host_totals:
            ctypes.memmove(state.host_totals, state.totals.data_ptr(), state.totals.nbytes)
