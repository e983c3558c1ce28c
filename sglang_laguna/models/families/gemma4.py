"""Gemma 4's mixture of experts, which runs beside a dense MLP in every layer."""

from sglang_laguna.formats.activation import Activation
from sglang_laguna.models.family import Config, Family, is_dense


def _usual_keys(config: Config) -> Config:
    if not config.get("enable_moe_block"):
        raise is_dense("gemma4")
    return {
        "num_experts_per_tok": config.get("top_k_experts"),
        "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
        "tie_word_embeddings": config.get("tie_word_embeddings", True),
    }


GEMMA4 = Family(
    block="model.language_model.layers.{layer}",
    router="router.proj.weight",
    usual_keys=_usual_keys,
    hidden_acts=("gelu_pytorch_tanh",),
    activation=lambda config, layer: Activation("gelu_tanh"),
    # Layers with full attention use their keys as values.
    may_lack=("v_proj",),
    stored_buffers=r"language_model\..*\.layer_scalar$|\.std_(bias|scale)$",
)
