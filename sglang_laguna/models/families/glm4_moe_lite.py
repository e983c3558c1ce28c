"""GLM-4.7-Flash: GLM-4.5's MoE block, with DeepSeek-V3's attention."""

from dataclasses import replace

from sglang_laguna.models.families.deepseek_v3 import latent_rope
from sglang_laguna.models.families.glm4_moe import GLM4_MOE

GLM4_MOE_LITE = replace(
    GLM4_MOE, attention_fixes=latent_rope, loads_kv_scales=True, all_to_all=("deepep", "mooncake")
)
