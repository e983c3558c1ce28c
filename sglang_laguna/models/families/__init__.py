"""The families, by `model_type`. To add one, write its file and list it here."""

from sglang_laguna.models.families import granitemoe, laguna, qwen3_moe

FAMILIES = {
    "laguna": laguna.LAGUNA,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "granitemoe": granitemoe.GRANITEMOE,
}
