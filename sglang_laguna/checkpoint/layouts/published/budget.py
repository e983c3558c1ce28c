"""How many experts each tier keeps hot, and what an expert weighs."""

from __future__ import annotations

from sglang_laguna.checkpoint.layouts.published.tier_map import TAIL_BITS
from sglang_laguna.checkpoint.stored import even_form, slice_bytes
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.models.spec import ModelSpec

_HOT_SHARE = {"TR2": 3 / 8, "TR3": 1 / 4}


def tier_budget(tier: str, num_experts: int) -> tuple[int, int]:
    """The hot count and the tail's bits with which TR2 or TR3 is made."""
    return int(num_experts * _HOT_SHARE[tier]), TAIL_BITS[tier]


def tail_expert_bytes(spec: ModelSpec, bits: int, slices: int) -> int:
    return slices * slice_bytes(even_form(Trellis(bits), spec.width, slices)[0], spec.hidden)
