"""Xiaomi's MiMo-V2. Its MTP layers are dense."""

import re
from dataclasses import replace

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

_ATTENTION = re.compile(r"model(\.mtp)?\.layers\.([0-9]{1,9})\.self_attn\.([vo])_proj")
_MAX_SIZE = 1 << 16


def _altered(config: Config, module: str) -> Altered:
    """exllamav3 folds the values' scale into `o_proj`, and pads value heads to the keys' size."""
    if not (match := _ATTENTION.fullmatch(module)):
        return Altered()
    if match[3] == "o":
        if (scale := config.get("attention_value_scale")) is None:
            return Altered()
        if as_number(scale, "attention_value_scale") <= 0:
            raise wrong("attention_value_scale", scale, "positive")
        return Altered(factor=float(scale))
    kinds = dict(enumerate(layer_numbers(config, "hybrid_layer_pattern")))
    slides = match[1] or kinds.get(int(match[2])) == 1  # as every MTP layer does

    def size(key: str) -> int:
        key = f"swa_{key}" if slides and config.get(f"swa_{key}") else key
        return as_integer(config.get(key), key, 1, _MAX_SIZE)

    if config.get("v_head_dim") is None or size("v_head_dim") >= size("head_dim"):
        return Altered()
    return Altered(heads=(size("num_key_value_heads"), size("v_head_dim"), size("head_dim")))


MIMO_V2_FLASH = Family(
    sparse_layers=by_layer_flags,
    vision_parts=(("qkv", QKV),),
    altered=_altered,
    may_divide_up=lambda layer: layer == 47,
    router_biases=ROUTER_BIAS,
    preset=(
        # The checkpoint leaves out those that are zero.
        r"^visual\..*(bias|sinks)$",
        # The first loads itself from a folder of its own; the second is never called.
        r"^audio_tokenizer\.|^input_local_transformer\.embed_tokens\.",
    ),
    all_to_all=("deepep", "mooncake"),
)
MIMO_V2 = replace(
    MIMO_V2_FLASH,
    transformers_gap=lambda config: "transformers has a class for MiMo-V2-Flash, but not MiMo-V2",
)
