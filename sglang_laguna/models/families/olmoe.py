"""Ai2's OLMoE."""

from sglang_laguna.models.family import Family

OLMOE = Family(width_key="intermediate_size")
