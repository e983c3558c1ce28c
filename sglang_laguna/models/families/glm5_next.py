"""GLM-5.3-Flash."""

from dataclasses import replace

from sglang_laguna.models.families.deepseek_v3 import DEEPSEEK_V3
from sglang_laguna.models.family import QKV

GLM5_NEXT = replace(
    DEEPSEEK_V3,
    block="model.language_model.layers.{layer}.mlp",
    other_blocks=("model.layers.{layer}.mlp",),
    vision_parts=(("qkv", QKV),),
    joined_modules=(
        ("self_attn.qkv_proj", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
        ("self_attn.conv1d", ("self_attn.q_conv1d", "self_attn.k_conv1d", "self_attn.v_conv1d")),
    ),
)
