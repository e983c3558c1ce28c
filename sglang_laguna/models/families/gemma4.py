"""Gemma 4's mixture of experts, which runs beside a dense MLP in every layer."""

from typing import Any

from sglang_laguna.formats.activation import Activation
from sglang_laguna.models import rope
from sglang_laguna.models.family import Config, Family, is_dense
from sglang_laguna.storage.fields import wrong


def _usual_keys(config: Config) -> Config:
    if not config.get("enable_moe_block"):
        raise is_dense("gemma4")
    return {
        "num_experts_per_tok": config.get("top_k_experts"),
        "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
        "tie_word_embeddings": config.get("tie_word_embeddings", True),
    }


def _attention_fixes(config: Config) -> dict[str, Any]:
    """SGLang reads no scaling, and has a theta of 10000 for a kind of layer without an entry."""
    own = rope.stated(config)
    if own and not rope.is_nested(own):
        raise wrong("rope_parameters", own, "given for each kind of layer")
    for kind, entry in rope.by_kind(own, 1.0).items():
        if rope.flat(entry, ("default", "proportional")).get("factor", 1) != 1:
            raise wrong(f"the RoPE factor of {kind}", entry["factor"], "1, as SGLang ignores it")
    return {}


GEMMA4 = Family(
    block="model.language_model.layers.{layer}",
    router="router.proj.weight",
    usual_keys=_usual_keys,
    hidden_acts=("gelu_pytorch_tanh",),
    activation=lambda config, layer: Activation("gelu_tanh"),
    attention_fixes=_attention_fixes,
    # Layers with full attention use their keys as values.
    may_lack=("v_proj",),
    stored_buffers=r"language_model\..*\.layer_scalar$|\.std_(bias|scale)$",
)
