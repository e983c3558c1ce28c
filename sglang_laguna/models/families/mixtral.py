"""Mixtral."""

from sglang_laguna.models import rope
from sglang_laguna.models.family import Family

MIXTRAL = Family(
    block="model.layers.{layer}.block_sparse_moe",
    projections=("w1", "w3", "w2"),
    width_key="intermediate_size",
    attention_fixes=rope.without_scaling,
)
