"""Xiaomi's MiMo-V2. Its MTP layers are dense."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from sglang_laguna.models import rope
from sglang_laguna.models.family import (
    QKV,
    ROUTER_BIAS,
    Altered,
    Config,
    Family,
    by_layer_flags,
    layer_numbers,
)
from sglang_laguna.storage.fields import as_integer, as_number, wrong

_LAYER = re.compile(r"model(\.mtp)?\.layers\.([0-9]{1,9})\.self_attn\.")
_ALTERED = re.compile(_LAYER.pattern + "([vo])_proj")
_MAX_SIZE = 1 << 16


def _size(config: Config, module: str, key: str) -> int:
    """Sliding layers, among them every MTP layer, have sizes of their own."""
    kinds = dict(enumerate(layer_numbers(config, "hybrid_layer_pattern")))
    slides = (match := _LAYER.match(module)) and (match[1] or kinds.get(int(match[2])) == 1)
    key = f"swa_{key}" if slides and config.get(f"swa_{key}") else key
    return as_integer(config.get(key), key, 1, _MAX_SIZE)


def _qkv_rows(config: Config, module: str) -> list[int]:
    """Every layer has as many shards as a full-attention layer has KV heads."""
    shards = as_integer(config.get("num_key_value_heads"), "num_key_value_heads", 1, _MAX_SIZE)
    size = partial(_size, config, module)
    queries, keys = size("num_attention_heads") // shards, size("num_key_value_heads") // shards
    value_dim = size("v_head_dim" if config.get("v_head_dim") else "head_dim")
    return [queries * size("head_dim"), keys * size("head_dim"), keys * value_dim] * shards


def _altered(config: Config, module: str) -> Altered:
    """exllamav3 folds the values' scale into `o_proj`, and pads value heads to the keys' size."""
    if not (match := _ALTERED.fullmatch(module)):
        return Altered()
    if match[3] == "o":
        if (scale := config.get("attention_value_scale")) is None:
            return Altered()
        if as_number(scale, "attention_value_scale") <= 0:
            raise wrong("attention_value_scale", scale, "positive")
        return Altered(factor=float(scale))
    size = partial(_size, config, module)
    if config.get("v_head_dim") is None or size("v_head_dim") >= size("head_dim"):
        return Altered()
    return Altered(heads=(size("num_key_value_heads"), size("v_head_dim"), size("head_dim")))


def _attention_fixes(config: Config) -> dict[str, Any]:
    """SGLang has a theta for each kind of layer, and one of everything else."""
    if not rope.is_nested(own := rope.stated(config)):
        return rope.in_both_forms(config)
    ropes = rope.by_kind(own, 0.334)
    full, sliding = (ropes.get(kind, {}) for kind in (rope.FULL, rope.SLIDING))
    if (
        not full
        or full[rope.SHARE] != sliding.get(rope.SHARE)
        or rope.scaling(full) != rope.scaling(sliding)
    ):
        raise wrong("rope_parameters", own, "alike for both kinds of layer, but for rope_theta")
    return rope.in_both_forms({"rope_parameters": full}) | {"swa_rope_theta": sliding[rope.THETA]}


MIMO_V2_FLASH = Family(
    sparse_layers=by_layer_flags,
    vision_parts=(("qkv", QKV),),
    altered=_altered,
    qkv_rows=_qkv_rows,
    attention_fixes=_attention_fixes,
    may_divide_up=lambda layer: layer == 47,
    router_biases=ROUTER_BIAS,
    preset=(
        # The checkpoint leaves out those that are zero.
        r"^visual\..*(bias|sinks)$",
        # The first loads itself from a folder of its own; the second is never called.
        r"^audio_tokenizer\.|^input_local_transformer\.embed_tokens\.",
    ),
    audio_folder="audio_tokenizer",
    all_to_all=("deepep", "mooncake"),
)
MIMO_V2 = replace(
    MIMO_V2_FLASH,
    transformers_gap=lambda config: "transformers has a class for MiMo-V2-Flash, but not MiMo-V2",
)
