"""GLM-5 to 5.3, which differ from DeepSeek-V3 only in attention."""

from sglang_laguna.models.families.deepseek_v3 import DEEPSEEK_V3

GLM_MOE_DSA = DEEPSEEK_V3
