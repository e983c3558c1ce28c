"""MiniMax-M3."""

from dataclasses import replace

from sglang_laguna.models.families.mixtral import MIXTRAL
from sglang_laguna.models.family import Activation, Config, by_layer_flags
from sglang_laguna.storage.fields import as_number


def _activation(config: Config) -> Activation:
    limit = as_number(config.get("swiglu_limit", 7.0), "swiglu_limit")
    return Activation(limit, as_number(config.get("swiglu_alpha", 1.702), "swiglu_alpha"), 1.0)


MINIMAX_M3_VL = replace(
    MIXTRAL,
    block="language_model.model.layers.{layer}.block_sparse_moe",
    sparse_layers=by_layer_flags,
    # transformers saves `silu` in the place of the published name.
    hidden_acts=("swigluoai", "silu"),
    activation=_activation,
    all_to_all=("deepep",),
)
