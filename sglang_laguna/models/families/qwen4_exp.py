"""Qwen3.8-Flash-Next, whose MoE block and tensor names are Qwen3.5's."""

from sglang_laguna.models.families.qwen3_5_moe import QWEN3_5_MOE

QWEN4_EXP = QWEN3_5_MOE
