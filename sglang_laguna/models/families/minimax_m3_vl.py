"""MiniMax-M3."""

from dataclasses import replace

from sglang_laguna.formats.activation import Activation
from sglang_laguna.models.families.minimax_m2 import with_rotary_dim
from sglang_laguna.models.families.mixtral import MIXTRAL
from sglang_laguna.models.family import Config, by_layer_flags, swiglu_limit
from sglang_laguna.storage.fields import as_number


def _activation(config: Config, layer: int) -> Activation:
    limit = swiglu_limit(config, usual=7.0)
    sharpness = as_number(config.get("swiglu_alpha", 1.702), "swiglu_alpha")
    return Activation(limit=limit, sharpness=sharpness, offset=1.0)


MINIMAX_M3_VL = replace(
    MIXTRAL,
    block="language_model.model.layers.{layer}.block_sparse_moe",
    sparse_layers=by_layer_flags,
    # transformers saves `silu` in the place of the published name.
    hidden_acts=("swigluoai", "silu"),
    activation=_activation,
    router_biases=("e_score_correction_bias",),
    attention_fixes=with_rotary_dim,
    # A draft, which SGLang takes only from a folder of its own.
    needless=lambda config: (r"\.model\.dspark\.",),
    # The tower never calls it.
    preset=(r"\.vision_model\.post_layernorm\.",),
    all_to_all=("deepep",),
)
