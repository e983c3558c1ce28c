"""What the layer benchmark measures: model shapes, tiers, routings and row counts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Any

from sglang_laguna.formats.codebooks import MUL1, PAIR
from sglang_laguna.formats.encodings import NVFP4, Encoding, Trellis


@dataclass(frozen=True)
class Model:
    num_experts: int
    top_k: int
    hidden: int
    width: int


@dataclass(frozen=True)
class Skew:
    """Under skewed routing, the first `experts` of a layer take `routes` of the routes."""

    name: str
    experts: float
    routes: float


@dataclass(frozen=True)
class Tier:
    """How a layer's experts are stored."""

    summary: str
    shares: Mapping[Encoding, float]  # of the experts, the most precise encoding first
    skew: Skew
    slices: int = 1
    shared_vectors: bool = False

    @property
    def is_published(self) -> bool:
        return NVFP4 in self.shares

    @property
    def is_stock(self) -> bool:
        return len(self.shares) == 1

    @property
    def has_int8(self) -> bool:
        return any(isinstance(each, Trellis) and each.codebook.slope for each in self.shares)

    def group_sizes(self, num_experts: int) -> dict[Encoding, int]:
        ends = [round(num_experts * end) for end in accumulate(self.shares.values(), initial=0.0)]
        return dict(zip(self.shares, (end - start for start, end in pairwise(ends)), strict=True))


MODELS = {
    "laguna-s": Model(256, 10, 3072, 1024),
    "laguna-xs": Model(256, 8, 2048, 512),
    "glm-5.3-flash": Model(288, 8, 4096, 2048),
    "qwen3.6-35b": Model(256, 8, 2048, 512),
}
# Measured on Granite MoE, with the hot experts chosen by saliency.
_TR3_SKEW, _TR2_SKEW = Skew("TR3", 1 / 4, 0.43), Skew("TR2", 3 / 8, 0.59)
# The matrices' rates in Granite's plans for `convert`, bare and with `--codebook pair`.
_MIXED_RATES = {5: 0.009, 4: 0.081, 3.5: 0.552, 3: 0.358}
_PAIRED_RATES = {5: 0.011, 4: 0.082, 3.5: 0.542, 3: 0.365}
TIERS = {
    "paired": Tier(
        "pair at 3 to 4 bits, shared vectors",
        {Trellis(bits, MUL1 if bits > 4 else PAIR): it for bits, it in _PAIRED_RATES.items()},
        _TR3_SKEW,
        shared_vectors=True,
    ),
    "mixed": Tier(
        "mul1 at 3 to 5 bits, shared vectors",
        {Trellis(bits, MUL1): share for bits, share in _MIXED_RATES.items()},
        _TR3_SKEW,
        shared_vectors=True,
    ),
    "K3-mul1": Tier("a stock 3-bit pack", {Trellis(3, MUL1): 1}, _TR3_SKEW),
    "K4-mcg": Tier("a stock 4-bit pack", {Trellis(4): 1}, _TR3_SKEW),
    "TR3": Tier("NVFP4 and 3-bit mcg", {NVFP4: 1 / 4, Trellis(3): 3 / 4}, _TR3_SKEW, slices=2),
    "TR2": Tier("NVFP4 and 2-bit mcg", {NVFP4: 3 / 8, Trellis(2): 5 / 8}, _TR2_SKEW, slices=2),
}
CONVERTED_TIERS = ("paired", "mixed")
PUBLISHED_TIERS = tuple(name for name, tier in TIERS.items() if tier.is_published)
TP_SIZES = (1, 2)
ROUTINGS = ("uniform", "skewed")
# Each is a model and a TP size.
HEADLINE = ("laguna-s", 1)
OTHER_SHAPES = (("glm-5.3-flash", 1), ("glm-5.3-flash", 2), ("qwen3.6-35b", 1))

SERVED_LAYERS = 48  # all of Laguna-S
PLANNED_ROWS = 8192  # the largest batch that a workspace is sized for
OVERSIZED_ROWS = 10 * PLANNED_ROWS
ALL_TOKENS = tuple(2**power for power in range(14))
FEW_TOKENS = (1, 16, 256, 4096)
LOW_LATENCY_TOKENS, LOW_LATENCY_WIRES = (16, 128), ("bf16", "fp8")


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
        return (self.model, self.tp) == HEADLINE

    @property
    def hot_share(self) -> float:
        """The expected share of routes that go to a published tier's NVFP4 experts."""
        skew = TIERS[self.tier].skew
        return skew.routes if self.routing == "skewed" else skew.experts

    @property
    def routes(self) -> int:
        return self.tokens * MODELS[self.model].top_k

    @property
    def batch_key(self) -> str:
        """Equal for cases that get the same inputs and routes. It also seeds them."""
        skew = TIERS[self.tier].skew.name if self.routing == "skewed" else "any"
        return f"{self.model} tp{self.tp} {skew} {self.routing} {self.tokens}"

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


def usual_cases(
    tiers: Sequence[str] = tuple(TIERS),
    routings: Sequence[str] = ROUTINGS,
    tokens: Sequence[int] | None = None,
) -> list[Case]:
    """Whole Laguna-S in each of `tiers`, and the other shapes in those that `convert` writes."""
    cases = []
    for model, tp in (HEADLINE, *OTHER_SHAPES):
        chosen = [tier for tier in tiers if (model, tp) == HEADLINE or tier in CONVERTED_TIERS]
        cases += select_cases([model], chosen, [tp], routings, tokens)
    return cases


def tier_name(text: str) -> str:
    """A tier's name, from that name in any case."""
    return {name.lower(): name for name in TIERS}.get(text.lower(), text)


def _unique(values: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(values))
