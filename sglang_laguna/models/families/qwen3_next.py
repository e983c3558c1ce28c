"""Qwen3-Next."""

from sglang_laguna.models.family import Family

QWEN3_NEXT = Family(
    draft_block="mtp.layers.{layer}.mlp",
    least_drafts=lambda config: 1,  # its config does not mention that layer
    all_to_all=("deepep",),
)
