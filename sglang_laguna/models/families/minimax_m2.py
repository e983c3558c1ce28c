"""MiniMax-M2, which has Mixtral's tensor names."""

from dataclasses import replace

from sglang_laguna.models.families.mixtral import MIXTRAL

MINIMAX_M2 = replace(MIXTRAL, all_to_all=("deepep",))
