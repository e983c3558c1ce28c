"""The families, by `model_type`. To add one, write its file and list it here."""

from sglang_laguna.models.families import (
    deepseek_v3,
    deepseek_v4,
    glm4_moe,
    glm5_next,
    glm_moe_dsa,
    granitemoe,
    laguna,
    mimo_v2,
    minimax_m2,
    minimax_m3_vl,
    mixtral,
    olmoe,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen4_exp,
)

FAMILIES = {
    "laguna": laguna.LAGUNA,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "granitemoe": granitemoe.GRANITEMOE,
    "glm5_next": glm5_next.GLM5_NEXT,
    "deepseek_v4": deepseek_v4.DEEPSEEK_V4,
    "deepseek_v41": deepseek_v4.DEEPSEEK_V41,
    "glm_moe_dsa": glm_moe_dsa.GLM_MOE_DSA,
    "qwen4_exp": qwen4_exp.QWEN4_EXP,
    "qwen3_5_moe": qwen3_5_moe.QWEN3_5_MOE,
    "qwen3_5_moe_text": qwen3_5_moe.QWEN3_5_MOE,  # saved without its vision tower
    "qwen3_next": qwen3_next.QWEN3_NEXT,
    "glm4_moe": glm4_moe.GLM4_MOE,
    "deepseek_v3": deepseek_v3.DEEPSEEK_V3,
    "minimax_m2": minimax_m2.MINIMAX_M2,
    "minimax_m3_vl": minimax_m3_vl.MINIMAX_M3_VL,
    "mimo_v2": mimo_v2.MIMO_V2,
    "mimo_v2_flash": mimo_v2.MIMO_V2_FLASH,
    "mixtral": mixtral.MIXTRAL,
    "olmoe": olmoe.OLMOE,
}
