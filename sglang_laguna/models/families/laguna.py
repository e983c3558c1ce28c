"""poolside's Laguna."""

from typing import Any

from sglang_laguna.models import rope
from sglang_laguna.models.family import ROUTER_BIAS, Config, Family, by_layer_types
from sglang_laguna.storage.fields import as_object


def _sparse_layers(config: Config, count: int) -> list[int]:
    return by_layer_types(config, count) if config.get("mlp_layer_types") else [*range(1, count)]


def _attention_fixes(config: Config) -> dict[str, Any]:
    """SGLang skips a flat `rope_parameters`, and fills one kind's gaps from the other's."""
    own = rope.stated(config)
    if rope.is_nested(own):
        ropes = rope.by_kind(own, 1.0)
    else:
        sliding = as_object(config.get("swa_rope_parameters") or {}, "swa_rope_parameters")
        ropes = {rope.FULL: own, rope.SLIDING: rope.numbers(own) | sliding}
    fixes: dict[str, Any] = {}
    for kind, entry in ropes.items():
        prefix = "swa_" if kind == rope.SLIDING else ""
        fixes |= {prefix + key: value for key, value in rope.numbers(entry).items()}
        if entry.get("attention_factor") is not None:  # which wins, as in transformers
            entry = {key: value for key, value in entry.items() if not key.startswith("mscale")}
        fixes[f"{prefix or 'full_'}rope_scaling"] = rope.scaling(rope.servable(entry))
    return fixes


def _transformers_gap(config: Config) -> str | None:
    scores = config.get("moe_router_score_func", "sigmoid")
    if scores == "sigmoid":
        return None
    return f"moe_router_score_func is {scores!r}, but transformers can only route by sigmoid"


LAGUNA = Family(
    sparse_layers=_sparse_layers,
    # Its experts' outputs overflow fp16.
    may_divide_up=lambda layer: True,
    attention_fixes=_attention_fixes,
    transformers_gap=_transformers_gap,
    router_biases=("experts.e_score_correction_bias", *ROUTER_BIAS),
    counts_experts=True,
)
