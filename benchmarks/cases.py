"""What the layer benchmark measures: model shapes, tiers, routings and row counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any


@dataclass(frozen=True)
class Model:
    num_experts: int
    top_k: int
    hidden: int
    width: int


@dataclass(frozen=True)
class Tier:
    hot_fraction: float
    bits: int
    skewed_hot_share: float  # of routes; measured on Granite MoE with experts chosen by saliency


MODELS = {"laguna-s": Model(256, 10, 3072, 1024), "laguna-xs": Model(256, 8, 2048, 512)}
TIERS = {"TR3": Tier(1 / 4, 3, 0.43), "TR2": Tier(3 / 8, 2, 0.59)}
TP_SIZES = (1, 2)
ROUTINGS = ("uniform", "skewed")
STORED_SLICES = 2

PLANNED_ROWS = 8192  # the largest batch that a workspace is sized for
OVERSIZED_ROWS = 10 * PLANNED_ROWS
ALL_TOKENS = tuple(2**power for power in range(14))
FEW_TOKENS = (1, 16, 256, 4096)


@dataclass(frozen=True)
class Case:
    """One row of the results."""

    model: str
    tier: str
    tp: int
    routing: str
    tokens: int

    @property
    def is_headline(self) -> bool:
        return self.model == "laguna-s" and self.tp == 1

    @property
    def hot_count(self) -> int:
        return round(MODELS[self.model].num_experts * TIERS[self.tier].hot_fraction)

    @property
    def hot_share(self) -> float:
        """The expected share of routes that go to hot experts."""
        tier = TIERS[self.tier]
        return tier.skewed_hot_share if self.routing == "skewed" else tier.hot_fraction

    @property
    def routes(self) -> int:
        return self.tokens * MODELS[self.model].top_k

    @property
    def batch_key(self) -> str:
        """Equal for cases that get the same inputs and routes. Uniform routes ignore the tier."""
        tier = self.tier if self.routing == "skewed" else "any"
        return f"{self.model} tp{self.tp} {tier} {self.routing} {self.tokens}"

    def __str__(self) -> str:
        return f"{self.model} tp{self.tp} {self.tier} {self.routing} {self.tokens}"


def select_cases(
    models: Sequence[str],
    tiers: Sequence[str],
    tp_sizes: Sequence[int],
    routings: Sequence[str],
    tokens: Sequence[int] | None,
) -> list[Case]:
    """Without `tokens`, shapes other than whole Laguna-S get a few counts and one routing."""
    cases = []
    for model, tp, tier, routing in product(*map(_unique, (models, tp_sizes, tiers, routings))):
        if tokens:
            counts: Sequence[int] = sorted(set(tokens))
        elif Case(model, tier, tp, routing, 1).is_headline:
            counts = (*ALL_TOKENS, OVERSIZED_ROWS)
        else:
            counts = FEW_TOKENS if routing == routings[0] else ()
        cases += [Case(model, tier, tp, routing, count) for count in counts]
    return cases


def _unique(values: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(values))
