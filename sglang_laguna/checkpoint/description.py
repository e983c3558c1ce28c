"""What `config.json` says about quantization. Importing this costs a stock server nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeGuard

from pydantic import BaseModel, Field

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_integer, as_model, as_word, shown

SLICED_KEY = "hybrid_tr3_tail"
_MODELS_FP8 = re.compile(r"deepseek_v[0-9_.]+_fp8")
_EXPERTS_BY_LAYER = re.compile(r"\w*experts_(per|by)_layer")
# A rotation at these two is already folded into the stored weights.
_FOLDED = ("weight_input", "weight_output")


class _Application(BaseModel):
    location: str


class _Transform(BaseModel):
    apply: list[_Application] = Field(default_factory=list)


class _Transforms(BaseModel):
    config_groups: dict[str, _Transform]


def setting(config: Mapping[str, Any], key: str) -> Any:
    """A multimodal model may keep a setting with its text model's."""
    text = config.get("text_config")
    return config.get(key) or (text.get(key) if isinstance(text, dict) else None)


def quantization_config(config: Mapping[str, Any]) -> Any:
    return setting(config, "quantization_config")


def is_exl3(quantization: object) -> TypeGuard[dict[str, Any]]:
    return quant_method(quantization) == "exl3"


def quant_method(quantization: object) -> str | None:
    return as_word(quantization.get("quant_method")) if isinstance(quantization, dict) else None


def in_sglangs_words(quantization: dict[str, Any] | None) -> dict[str, Any] | None:
    """vLLM names FP8 after the model whose variant of it is meant; SGLang goes by the model."""
    if quantization and _MODELS_FP8.fullmatch(quant_method(quantization) or ""):
        return quantization | {"quant_method": "fp8"}
    return quantization


def refuse_uneven_experts(config: Mapping[str, Any], num_experts: int) -> None:
    """Some pruned models keep each layer's count under a key that SGLang's classes do not read."""
    for key, value in config.items():
        if _EXPERTS_BY_LAYER.fullmatch(key) and isinstance(value, dict | list):
            counts = value.values() if isinstance(value, dict) else value
            # Dense layers have none.
            if any(it and as_integer(it, key, 0, 1 << 30) not in (0, num_experts) for it in counts):
                raise LagunaError(
                    f"{key} gives layers different counts of experts, but SGLang builds every "
                    f"router with {num_experts}; use a pack that was pruned evenly."
                )


def refuse_online_transforms(*holders: Mapping[str, Any]) -> None:
    for transforms in filter(None, (holder.get("transform_config") for holder in holders)):
        for group in as_model(_Transforms, transforms, "transform_config").config_groups.values():
            for application in group.apply:
                if as_word(application.location) not in _FOLDED:
                    raise LagunaError(
                        f"transform_config has a rotation at {shown(application.location)}, which "
                        f"hybrid layers do not apply; only {' and '.join(_FOLDED)} are supported."
                    )
