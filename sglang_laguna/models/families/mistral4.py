"""Mistral Small 4.

SGLang reads it only in Mistral's own format, and runs that as DeepSeek-V3 with a softmax router.
Packs have transformers' format, so SGLang is told the same of their text model.
"""

from typing import Any

from sglang_laguna.models.families.deepseek_v3 import latent_rope
from sglang_laguna.models.family import Config, Family, after_dense_layers
from sglang_laguna.models.rope import stated
from sglang_laguna.storage.fields import as_object, wrong

_LEFT_OUT = {"text_config", "vision_config", "quantization_config", "head_dim", "qk_head_dim"}
_LEFT_OUT |= {"rope_scaling", "partial_rotary_factor"}


def _as_deepseek(config: Config) -> dict[str, Any]:
    if config.get("rope_interleave", True) is not True:
        raise wrong("rope_interleave", config["rope_interleave"], "true")
    rope = as_object(stated(config) or None, "rope_parameters")
    rope.pop("partial_rotary_factor", None)  # `qk_rope_head_dim` says as much
    fields = {key: value for key, value in config.items() if key not in _LEFT_OUT}
    if beta := rope.pop("llama_4_scaling_beta", None):
        length = rope.get("original_max_position_embeddings")
        fields["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": length}
    return fields | {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        # As in Mistral's own format, YaRN leaves the scale of the attention scores alone.
        "rope_parameters": rope | {"apply_yarn_scaling": False},
        "first_k_dense_replace": config.get("first_k_dense_replace", 0),
        "moe_layer_freq": 1,
        "topk_method": None,
        "scoring_func": "softmax",
        "num_nextn_predict_layers": 0,
    }


def _attention_fixes(config: Config) -> dict[str, Any]:
    """An override of its RoPE must be translated too."""
    served = _as_deepseek(config)
    return latent_rope(served) | {"llama_4_scaling": served.get("llama_4_scaling")}


MISTRAL4 = Family(
    block="language_model.model.layers.{layer}.mlp",
    other_blocks=("model.language_model.layers.{layer}.mlp", "model.layers.{layer}.mlp"),
    sparse_layers=lambda config, count: after_dense_layers(
        {"first_k_dense_replace": 0, **config}, count
    ),
    may_divide_up=lambda layer: True,
    attention_fixes=_attention_fixes,
    served_as=_as_deepseek,
    renames=(
        (r"^language_model\.", ""),
        (r"^model\.language_model\.", "model."),
        # Its FP8 has one scale a matrix.
        (r"\.weight_scale_inv$", ".weight_scale"),
        (r"\.activation_scale$", ".input_scale"),
    ),
    loads_kv_scales=True,
    scales_off_cuda=True,
)
