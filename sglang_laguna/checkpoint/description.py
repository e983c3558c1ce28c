"""What `config.json` says about quantization. Importing this costs a stock server nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeGuard

from pydantic import BaseModel, Field

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_model, as_word, shown

SLICED_KEY = "hybrid_tr3_tail"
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
    return isinstance(quantization, dict) and as_word(quantization.get("quant_method")) == "exl3"


def refuse_online_transforms(*holders: Mapping[str, Any]) -> None:
    for transforms in filter(None, (holder.get("transform_config") for holder in holders)):
        for group in as_model(_Transforms, transforms, "transform_config").config_groups.values():
            for application in group.apply:
                if as_word(application.location) not in _FOLDED:
                    raise LagunaError(
                        f"transform_config has a rotation at {shown(application.location)}, which "
                        f"hybrid layers do not apply; only {' and '.join(_FOLDED)} are supported."
                    )
