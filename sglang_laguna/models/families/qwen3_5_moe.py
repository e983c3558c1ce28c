"""Qwen3.5 and 3.6: Qwen3-Next's MoE block, in a multimodal wrapper."""

from dataclasses import replace

from sglang_laguna.models.families.qwen3_next import QWEN3_NEXT
from sglang_laguna.models.family import QKV

QWEN3_5_MOE = replace(
    QWEN3_NEXT,
    block="model.language_model.layers.{layer}.mlp",
    other_blocks=("model.layers.{layer}.mlp",),
    vision_parts=(("qkv", QKV),),
    wrapper_ties_head=True,
)
# Saved without its vision tower. exllamav3 keeps the wrapper's names, but SGLang's class does not.
QWEN3_5_MOE_TEXT = replace(QWEN3_5_MOE, renames=((r"^model\.language_model\.", "model."),))
