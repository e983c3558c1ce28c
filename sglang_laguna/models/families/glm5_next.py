"""GLM-5.3-Flash."""

from dataclasses import replace

from sglang_laguna.models.families.glm_moe_dsa import GLM_MOE_DSA
from sglang_laguna.models.family import QKV

GLM5_NEXT = replace(
    GLM_MOE_DSA,
    block="model.language_model.layers.{layer}.mlp",
    other_blocks=("model.layers.{layer}.mlp",),
    vision_parts=(("qkv", QKV),),
    joined_modules=(
        ("self_attn.qkv_proj", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
        ("self_attn.conv1d", ("self_attn.q_conv1d", "self_attn.k_conv1d", "self_attn.v_conv1d")),
    ),
    # The model ends in the plain mean of its residual streams, and its MTP layer has only one.
    needless=lambda config: (rf"\.hc_head[._]|\.layers\.{config['num_hidden_layers']}\.hc_",),
    # Its own code would clamp to a limit of zero.
    config_fixes=lambda config: {},
    attention_fixes=lambda config: {},  # it has no RoPE
)
