"""GLM-5 to 5.3 and DeepSeek-V3.2, which differ from DeepSeek-V3 only in attention."""

from dataclasses import replace

from sglang_laguna.models.families.deepseek_v3 import DEEPSEEK_V3

# A layer that reuses an earlier layer's choice of tokens has no indexer of its own.
GLM_MOE_DSA = replace(DEEPSEEK_V3, optional_modules=(r".+\.self_attn\.indexer\.",))
