"""Qwen3-Next."""

from sglang_laguna.models.family import Family

QWEN3_NEXT = Family(draft_block="mtp.layers.{layer}.mlp", loads_kv_scales=True)
