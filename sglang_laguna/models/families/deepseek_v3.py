"""DeepSeek-V3. SGLang builds GLM's later models and DeepSeek-V4 on its MoE block."""

from typing import Any

from sglang_laguna.models import rope
from sglang_laguna.models.family import (
    ALL_TO_ALL,
    ROUTER_BIAS,
    Config,
    Family,
    after_dense_layers,
    clamped_swiglu,
)
from sglang_laguna.storage.fields import as_number


def without_zero_limit(config: Config) -> dict[str, Any]:
    """To DeepSeek's own code, a limit of zero is no limit. SGLang would clamp to it."""
    limit = config.get("swiglu_limit")
    is_zero = limit is not None and as_number(limit, "swiglu_limit") == 0
    return {"swiglu_limit": None} if is_zero else {}


def latent_rope(config: Config) -> dict[str, Any]:
    """SGLang's latent attention takes any scaling for YaRN."""
    return rope.as_parameters(config, ("default", "yarn", "deepseek_yarn"))


DEEPSEEK_V3 = Family(
    sparse_layers=after_dense_layers,
    activation=clamped_swiglu,
    router_biases=ROUTER_BIAS,
    config_fixes=without_zero_limit,
    attention_fixes=latent_rope,
    loads_kv_scales=True,
    scales_off_cuda=True,
    all_to_all=ALL_TO_ALL,
)
