"""GLM-5.3-Flash."""

from dataclasses import replace

from sglang_laguna.models.families.deepseek_v3 import DEEPSEEK_V3

GLM5_NEXT = replace(
    DEEPSEEK_V3,
    block="model.language_model.layers.{layer}.mlp",
    other_blocks=("model.layers.{layer}.mlp",),
    vision_qkv="qkv",
)
