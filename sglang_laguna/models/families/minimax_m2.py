"""MiniMax-M2, which has Mixtral's tensor names."""

from dataclasses import replace

from sglang_laguna.models.families.mixtral import MIXTRAL

MINIMAX_M2 = replace(
    MIXTRAL,
    router_biases=("e_score_correction_bias",),
    may_lack_router_bias=True,
    all_to_all=("deepep",),
)
