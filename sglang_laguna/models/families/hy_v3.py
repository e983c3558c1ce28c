"""Tencent's Hy3."""

from sglang_laguna.models import rope
from sglang_laguna.models.family import Config, Family, after_dense_layers


def _usual_keys(config: Config) -> Config:
    return {"n_shared_experts": config.get("num_shared_experts")}


HY_V3 = Family(
    router="router.gate.weight",
    usual_keys=_usual_keys,
    sparse_layers=after_dense_layers,
    router_biases=("expert_bias",),
    attention_fixes=rope.without_scaling,
)
