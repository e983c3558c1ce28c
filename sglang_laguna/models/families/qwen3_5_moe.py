"""Qwen3.5 and 3.6: Qwen3-Next's MoE block, in a multimodal wrapper."""

from dataclasses import replace

from sglang_laguna.models.families.qwen3_next import QWEN3_NEXT
from sglang_laguna.models.family import QKV

QWEN3_5_MOE = replace(
    QWEN3_NEXT,
    block="model.language_model.layers.{layer}.mlp",
    other_blocks=("model.layers.{layer}.mlp",),
    vision_parts=(("qkv", QKV),),
)
