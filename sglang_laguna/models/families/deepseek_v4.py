"""DeepSeek-V4 and V4.1, which keep the tensor names of DeepSeek's own inference code."""

from dataclasses import replace
from typing import Any

import torch

from sglang_laguna.models import rope
from sglang_laguna.models.families.deepseek_v3 import DEEPSEEK_V3, without_zero_limit
from sglang_laguna.models.family import (
    QKV,
    Config,
    every_layer,
    hashed_layers,
    layer_numbers,
)
from sglang_laguna.storage.fields import wrong

_ENGRAM: dict[str, torch.dtype | None] = {
    "engram.embed.weight": torch.float8_e4m3fn,
    "engram.embed.scale": torch.float8_e8m0fnu,
}


def _needless(config: Config) -> tuple[str, ...]:
    return (
        # These layers do not choose by scores.
        *(rf"^layers\.{layer}\.ffn\.gate\.bias$" for layer in range(hashed_layers(config))),
        # It routes image tokens, and a server of text has none.
        r"\.gate\.bias_vl$",
        # SGLang lays images out without padding tokens.
        r"^image_pad$",
    )


def _attention_fixes(config: Config) -> dict[str, Any]:
    """Its YaRN never scales the rotated channels."""
    own = rope.flat(rope.stated(config), ("default", "yarn", "deepseek_yarn"))
    if own.get("attention_factor") not in (None, 1):
        raise wrong("attention_factor", own["attention_factor"], "1 for SGLang's DeepSeek-V4")
    return {"rope_parameters": own} if own else {}


def _transformers_gap(config: Config) -> str | None:
    if without_zero_limit(config):
        return "swiglu_limit is 0, which means no limit, but transformers would clamp to it"
    return None


DEEPSEEK_V4 = replace(
    DEEPSEEK_V3,
    block="layers.{layer}.ffn",
    other_blocks=("model.layers.{layer}.ffn",),
    projections=("w1", "w3", "w2"),
    sparse_layers=every_layer,
    draft_block="mtp.{layer}.ffn",
    # A DSpark draft has a layer for each of these, though V4's config then still says one.
    least_drafts=lambda config: len(layer_numbers(config, "dspark_target_layer_ids")) or 1,
    draft_experts_key="dspark_n_routed_experts",
    vision_parts=(("wqkv", QKV), ("w1", ("gate_proj", "up_proj"))),
    router_biases=("gate.bias",),
    needless=_needless,
    attention_fixes=_attention_fixes,
    transformers_gap=_transformers_gap,
    # DSpark runs without it, if the config or the launch says so.
    optional_modules=(r"mtp\.\d+\.confidence_head\.",),
)
DEEPSEEK_V41 = replace(
    DEEPSEEK_V4,
    # Its compressor has no position bias, for which exllamav3 stores zeros.
    needless=lambda config: (*_needless(config), r"\.attn\.compressor\.ape$"),
    tables=lambda config: dict.fromkeys(layer_numbers(config, "engram_layer_ids"), _ENGRAM),
    transformers_gap=lambda config: "transformers has no class for DeepSeek-V4.1",
)
