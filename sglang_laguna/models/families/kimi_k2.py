"""Kimi K2, which is DeepSeek-V3 under another name, and K2.5, which wraps it."""

from dataclasses import replace

from sglang_laguna.models.families.deepseek_v3 import DEEPSEEK_V3

KIMI_K2 = replace(
    DEEPSEEK_V3,
    transformers_gap=lambda config: "transformers knows Kimi K2's class only as deepseek_v3",
)
KIMI_K25 = replace(
    DEEPSEEK_V3,
    block="language_model.model.layers.{layer}.mlp",
    other_blocks=("language_model.layers.{layer}.mlp",),
)
