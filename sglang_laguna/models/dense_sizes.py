"""The true sizes of linear layers outside the routed experts, which a trellis stores padded."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sglang_laguna.models.spec import ModelSpec, padded

_Config = dict[str, Any]
_Size = Callable[[_Config], int] | None


def _queries(c: _Config) -> int:
    return int(c["heads"] * c["head_dim"])


def _keys(c: _Config) -> int:
    return int(c["num_key_value_heads"] * c["head_dim"])


def _mlp(c: _Config) -> int:
    return int(c.get("dense_intermediate_size") or c["intermediate_size"])


def _shared(c: _Config) -> int:
    width = c.get("shared_expert_intermediate_size") or c.get("shared_intermediate_size")
    return int(width or c["moe_intermediate_size"] * (c.get("n_shared_experts") or 1))


def _latent_queries(c: _Config) -> int:
    return int(c["heads"] * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"]))


def _mamba_inputs(c: _Config) -> int:
    heads = c["mamba_num_heads"]
    return int(2 * (heads * c["mamba_head_dim"] + c["n_groups"] * c["ssm_state_size"]) + heads)


def _key(name: str) -> Callable[[_Config], int]:
    return lambda c: int(c[name])


def _mlp_sizes(block: str, width: _Size) -> dict[str, tuple[_Size, _Size]]:
    fronts = dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), (width, None))
    backs = dict.fromkeys(("down_proj", "w2"), (None, width))
    return {f"{block}.{name}": sizes for name, sizes in (fronts | backs).items()}


# Outputs and inputs by the end of a module's name. `None` is the hidden size.
_TEXT: dict[str, tuple[_Size, _Size]] = {
    "lm_head": (_key("vocab_size"), None),
    "head": (_key("vocab_size"), None),
    "q_proj": (lambda c: _latent_queries(c) if c.get("kv_lora_rank") else _queries(c), None),
    "k_proj": (_keys, None),
    "v_proj": (lambda c: c["num_key_value_heads"] * c["v_head_dim"], None),
    "o_proj": (None, lambda c: c["heads"] * c["v_head_dim"]),
    "g_proj": (lambda c: _queries(c) if c["gating"] == "per-element" else c["heads"], None),
    "q_a_proj": (_key("q_lora_rank"), None),
    "q_b_proj": (_latent_queries, _key("q_lora_rank")),
    "kv_a_proj_with_mqa": (lambda c: c["kv_lora_rank"] + c["qk_rope_head_dim"], None),
    "kv_b_proj": (
        lambda c: c["heads"] * (c["qk_nope_head_dim"] + c["v_head_dim"]),
        _key("kv_lora_rank"),
    ),
    "indexer.wq_b": (lambda c: c["index_n_heads"] * c["index_head_dim"], _key("q_lora_rank")),
    "wq_a": (_key("q_lora_rank"), None),
    "indexer.wk": (_key("index_head_dim"), None),
    "indexer.weights_proj": (_key("index_n_heads"), None),
    "input_mix_weight_down": (_key("hc_lowrank"), None),
    "input_mix_weight_up": (None, _key("hc_lowrank")),
    **_mlp_sizes("mlp", _mlp),
    "mixer.in_proj": (_mamba_inputs, None),
    "mixer.out_proj": (None, lambda c: c["mamba_num_heads"] * c["mamba_head_dim"]),
    "fc1_latent_proj": (_key("moe_latent_size"), None),
    "fc2_latent_proj": (None, _key("moe_latent_size")),
    **_mlp_sizes("mixer", _mlp),
    **_mlp_sizes("shared_mlp", _shared),
    **_mlp_sizes("share_expert", _shared),
    **_mlp_sizes("shared_expert", _shared),
    **_mlp_sizes("shared_experts", _shared),
}
_WIDTH = _key("intermediate_size")
_VISION: dict[str, tuple[_Size, _Size]] = {
    **dict.fromkeys(("mlp.linear_fc1", "mlp.fc0"), (_WIDTH, None)),
    # The first of two, or in Kimi the second. Only a side that was padded to the width is trimmed.
    "mlp.fc1": (_WIDTH, _WIDTH),
    **dict.fromkeys(("mlp.linear_fc2", "mlp.fc2"), (None, _WIDTH)),
    **_mlp_sizes("mlp", _WIDTH),
    "patch_embed.proj": (None, lambda c: 3 * c["patch_size"] ** 2),
}
_VISION_TOWERS = {"visual", "vision", "vision_tower", "vision_model"}
_SHARED_KEYS = ("shared_expert_intermediate_size", "shared_intermediate_size", "n_shared_experts")


def is_in_vision_tower(module: str) -> bool:
    return not _VISION_TOWERS.isdisjoint(module.split("."))


def dense_splits(spec: ModelSpec, tp: int) -> bool:
    """SGLang deals out the channels of a dense MLP, and of a shared expert, only evenly."""
    config = spec.text_config
    has_dense = len(spec.sparse_layers) < spec.num_layers
    for width, is_built in ((_mlp, has_dense), (_shared, any(map(config.get, _SHARED_KEYS)))):
        with suppress(LookupError, TypeError, ValueError):
            if is_built and width(config) % tp:
                return False
    return True


def true_shape(spec: ModelSpec, module: str, stored: tuple[int, int]) -> tuple[int, int]:
    """`(out, in)` without the padding.

    A size that the config does not explain is left as stored. SGLang's parallel layers then take
    the channels that they need, which come before the padding, and its others refuse the shape.
    """
    in_tower = is_in_vision_tower(module)
    table = _VISION if in_tower else _TEXT
    name = f".{module}".removesuffix(".linear")  # which Gemma's tower adds
    if (sizes := next((table[end] for end in table if name.endswith(f".{end}")), None)) is None:
        return stored

    def trimmed(size: _Size, channels: int) -> int:
        with suppress(LookupError, TypeError, ValueError, ArithmeticError):
            config = spec.text_config["vision_config"] if in_tower else _layer_config(spec, module)
            if padded(true := int(size(config) if size else config["hidden_size"])) == channels:
                return true
        return channels

    return trimmed(sizes[0], stored[0]), trimmed(sizes[1], stored[1])


def _layer_config(spec: ModelSpec, module: str) -> _Config:
    config = {key: value for key, value in spec.text_config.items() if value is not None}
    per_layer, layer = config.get("num_attention_heads_per_layer"), spec.layer_of(module)
    heads = per_layer[layer] if per_layer and layer is not None else config["num_attention_heads"]
    head_dim = config.get("head_dim") or spec.model_hidden // config["num_attention_heads"]
    defaults = {"num_key_value_heads": heads, "head_dim": head_dim, "v_head_dim": head_dim}
    return defaults | config | {"heads": heads}
