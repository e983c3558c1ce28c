"""Qwen3-MoE."""

from sglang_laguna.models.family import Family, by_sparse_step

QWEN3_MOE = Family(sparse_layers=by_sparse_step, all_to_all=("deepep", "mooncake"))
