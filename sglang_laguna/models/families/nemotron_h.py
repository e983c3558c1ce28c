"""NVIDIA's Nemotron 3. Each layer is one of Mamba, attention, a dense MLP or routed experts."""

from typing import Any

from sglang_laguna.formats.activation import Activation
from sglang_laguna.models.family import MAX_LAYERS, ROUTER_BIAS, Config, Family, is_dense
from sglang_laguna.storage.fields import as_list


def _are_sparse(config: Config, prefix: str = "") -> list[bool]:
    """Older configs have a letter for each layer, and newer ones a word."""
    keys = (f"{prefix}{it}" for it in ("layers_block_type", "hybrid_override_pattern"))
    key = next((key for key in keys if config.get(key)), f"{prefix}layer_types")
    kinds: Any = config.get(key) or []
    listed = as_list(list(kinds) if isinstance(kinds, str) else kinds, key, MAX_LAYERS)
    return [kind in ("E", "moe") for kind in listed]


def _usual_keys(config: Config) -> Config:
    if not any(layers := _are_sparse(config)):
        raise is_dense("nemotron_h")
    return {
        "num_hidden_layers": len(layers),
        "hidden_act": config.get("mlp_hidden_act", "relu2"),
        "shared_expert_intermediate_size": config.get("moe_shared_expert_intermediate_size"),
    }


NEMOTRON_H = Family(
    block="backbone.layers.{layer}.mixer",
    other_blocks=("model.layers.{layer}.mixer",),
    projections=("up_proj", "down_proj"),
    stacked=("experts.up_proj", "experts.down_proj"),
    usual_keys=_usual_keys,
    latent_key="moe_latent_size",
    sparse_layers=lambda config, count: [at for at, it in enumerate(_are_sparse(config)) if it],
    hidden_acts=("relu2",),
    activation=lambda config, layer: Activation("relu2"),
    draft_block="mtp.layers.{layer}.mixer",
    # One step of the draft has several layers.
    least_drafts=lambda config: (
        len(_are_sparse(config, "mtp_")) if config.get("num_nextn_predict_layers") else 0
    ),
    router_biases=ROUTER_BIAS,
    attention_fixes=lambda config: {},  # it has no RoPE
    may_lack=("gate_proj",),
)
