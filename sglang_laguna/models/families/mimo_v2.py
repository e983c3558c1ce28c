"""Xiaomi's MiMo-V2. Its MTP layers are dense."""

from dataclasses import replace

from sglang_laguna.models.family import Family, by_layer_flags

MIMO_V2_FLASH = Family(sparse_layers=by_layer_flags, may_divide_up=lambda layer: layer == 47)
MIMO_V2 = replace(
    MIMO_V2_FLASH,
    transformers_gap=lambda config: "transformers has a class for MiMo-V2-Flash, but not MiMo-V2",
)
