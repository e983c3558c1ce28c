"""Qwen3-VL-MoE: Qwen3-MoE in a multimodal wrapper."""

from dataclasses import replace

from sglang_laguna.models.families.qwen3_moe import QWEN3_MOE
from sglang_laguna.models.family import QKV

QWEN3_VL_MOE = replace(
    QWEN3_MOE,
    block="model.language_model.layers.{layer}.mlp",
    vision_parts=(("qkv", QKV),),
    wrapper_ties_head=True,
)
