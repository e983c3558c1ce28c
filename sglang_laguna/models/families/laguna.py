"""poolside's Laguna."""

from sglang_laguna.models.family import ROUTER_BIAS, Config, Family, by_layer_types


def _sparse_layers(config: Config, count: int) -> list[int]:
    return by_layer_types(config, count) if config.get("mlp_layer_types") else [*range(1, count)]


def _transformers_gap(config: Config) -> str | None:
    scores = config.get("moe_router_score_func", "sigmoid")
    if scores == "sigmoid":
        return None
    return f"moe_router_score_func is {scores!r}, but transformers can only route by sigmoid"


LAGUNA = Family(
    sparse_layers=_sparse_layers,
    # Its experts' outputs overflow fp16.
    may_divide_up=lambda layer: True,
    transformers_gap=_transformers_gap,
    router_biases=("experts.e_score_correction_bias", *ROUTER_BIAS),
    counts_experts=True,
)
