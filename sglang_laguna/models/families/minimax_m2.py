"""MiniMax-M2, which has Mixtral's tensor names."""

from dataclasses import replace
from typing import Any

from sglang_laguna.models import rope
from sglang_laguna.models.families.mixtral import MIXTRAL
from sglang_laguna.models.family import Config
from sglang_laguna.storage.fields import as_number


def with_rotary_dim(config: Config) -> dict[str, Any]:
    """SGLang knows the rotated channels only by their count."""
    fixes = rope.as_parameters(config)
    if (share := rope.stated(config).get(rope.SHARE)) is not None:
        head = as_number(config.get("head_dim", 128), "head_dim")
        fixes["rotary_dim"] = int(head * as_number(share, rope.SHARE))
    return fixes


MINIMAX_M2 = replace(
    MIXTRAL,
    router_biases=("e_score_correction_bias",),
    may_lack_router_bias=True,
    attention_fixes=with_rotary_dim,
    all_to_all=("deepep",),
)
