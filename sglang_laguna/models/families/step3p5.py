"""Step 3.5 Flash, and Step 3.7, which adds a vision tower. Their MTP layers are dense."""

from dataclasses import replace
from typing import Any

from sglang_laguna.formats.activation import SWIGLU, Activation
from sglang_laguna.models import rope
from sglang_laguna.models.family import (
    MAX_LAYERS,
    QKV,
    Config,
    Family,
    by_layer_types,
    layer_numbers,
    renamed_keys,
)
from sglang_laguna.storage.fields import as_list, as_number, as_object, wrong

_KEYS = {
    "moe_num_experts": "num_local_experts",
    "moe_top_k": "num_experts_per_tok",
    "num_attention_groups": "num_key_value_heads",
    "share_expert_dim": "shared_expert_intermediate_size",
}


def _sparse_layers(config: Config, count: int) -> list[int]:
    if (listed := config.get("moe_layers_enum")) is None:
        return by_layer_types(config, count)
    numbers = listed.split(",") if isinstance(listed, str) else listed
    layers = layer_numbers({"moe_layers_enum": numbers}, "moe_layers_enum")
    return [layer for layer in range(count) if layer in layers]


def _activation(config: Config, layer: int) -> Activation:
    """Only the last few layers have a limit. The others have zero."""
    limits = as_list(config.get("swiglu_limits") or [], "swiglu_limits", MAX_LAYERS)
    limit = as_number(dict(enumerate(limits)).get(layer) or 0, "an entry of swiglu_limits")
    if limit < 0:
        raise wrong("an entry of swiglu_limits", limit, "positive or zero")
    return Activation(limit=limit, limits_result=True) if limit else SWIGLU


def _heads_by_layer(config: Config) -> dict[str, Any]:
    """Sliding layers have more heads. Unless told, Triton attention makes its buffers too small."""
    other = as_object(config.get("attention_other_setting") or {}, "attention_other_setting")
    if not (sliding := other.get("num_attention_heads")):
        return {}
    kinds = as_list(config.get("layer_types") or [], "layer_types", MAX_LAYERS)
    usual = config.get("num_attention_heads")
    heads = [sliding if kind == "sliding_attention" else usual for kind in kinds]
    return {"num_attention_heads_per_layer": heads}


def _attention_fixes(config: Config) -> dict[str, Any]:
    """SGLang reads lists by layer, and scales only the kinds of layer in `yarn_only_types`."""
    own = rope.stated(config)
    if rope.is_nested(own):
        raise wrong("rope_parameters", own, "flat for SGLang, with a rope_theta for each layer")
    if rope.is_scaled(own) and not (kinds := config.get("yarn_only_types")):
        raise wrong("yarn_only_types", kinds, "the kinds of layer whose RoPE is scaled")
    fixes = {"rope_parameters": rope.servable(own)} if "rope_type" in own else {}
    # A single theta in there is only the default, which transformers adds beside the list.
    return fixes | ({rope.THETA: own[rope.THETA]} if isinstance(own.get(rope.THETA), list) else {})


STEP3P5 = Family(
    block="model.layers.{layer}.moe",
    stacked=("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
    usual_keys=renamed_keys(_KEYS),
    sparse_layers=_sparse_layers,
    activation=_activation,
    router_biases=("router_bias",),
    config_fixes=_heads_by_layer,
    attention_fixes=_attention_fixes,
    transformers_gap=lambda config: "transformers has a class for Step 3.7, but not Step 3.5",
    loads_only_stacks=True,
)
STEP3P7 = replace(
    STEP3P5,
    other_blocks=("model.language_model.layers.{layer}.moe",),
    vision_parts=(("in_proj", QKV),),
    transformers_gap=lambda config: None,
    # exllamav3 spells these as a linear layer's.
    renames=((r"\.attn\.in_proj\.(weight|bias)$", r".attn.in_proj_\1"),),
)
