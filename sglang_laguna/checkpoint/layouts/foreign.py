"""Containers with codebooks of their own, which are refused by name."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.description import quant_method, quantization_config
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.hub import Snapshot

# By the files of their weights: other packs' lists of checksums share the name of b12x's manifest.
_CONTAINERS = {"b12x": "exl3-layer-*.safetensors", "EXLR8": "experts/exlr8-layer-*"}


def refuse_foreign(model_dir: Path, config: Mapping[str, Any], snapshot: Snapshot | None) -> None:
    method = quant_method(quantization_config(config))
    for maker, pattern in _CONTAINERS.items():
        found = snapshot.has(pattern) if snapshot else any(model_dir.glob(pattern))
        if found or method == maker.lower():
            raise LagunaError(
                f"{model_dir}: this is {maker}'s own container ({pattern}), which has other "
                "codebooks and is not supported; use an EXL3 pack of the same model."
            )
