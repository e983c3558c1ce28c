"""IBM's Granite MoE."""

from sglang_laguna.models import rope
from sglang_laguna.models.family import Family

GRANITEMOE = Family(
    block="model.layers.{layer}.block_sparse_moe",
    router="router.layer.weight",
    stacked=("input_linear.weight", "output_linear.weight"),
    width_key="intermediate_size",
    attention_fixes=rope.without_scaling,
)
