"""MiniMax-M2, which has Mixtral's tensor names."""

from sglang_laguna.models.families.mixtral import MIXTRAL

MINIMAX_M2 = MIXTRAL
