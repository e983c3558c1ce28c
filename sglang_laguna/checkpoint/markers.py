"""What `convert` leaves in a folder to say what it is."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_model

# In config.json, so that other backends can refuse the checkpoint by name.
CONFIG_KEY = "laguna_hybrid"
UNFINISHED_MARKER = "laguna-conversion-unfinished"
# Version 1 is the published layout. A pack says the lowest version that can read it.
EXPERTS_ONLY_VERSION = 2
PACKED_LINEARS_VERSION = 3  # a reader of 2 would undo exllamav3's folds, which ours lack
NEWEST_VERSION = PACKED_LINEARS_VERSION


class _Marker(BaseModel):
    format_version: int = 1


def is_our_pack(config: Mapping[str, Any]) -> bool:
    """Whether `convert --bpw` wrote it. Refuses a version that this release cannot read."""
    version = as_model(_Marker, config.get(CONFIG_KEY) or {}, CONFIG_KEY).format_version
    if version > NEWEST_VERSION:
        raise LagunaError(
            f"format_version is {version}, but this release reads up to {NEWEST_VERSION}; "
            "upgrade sglang-laguna."
        )
    return version >= EXPERTS_ONLY_VERSION


def refuse_unfinished(folder: Path) -> None:
    if os.path.lexists(folder / UNFINISHED_MARKER):
        raise LagunaError(
            f"{folder}: this conversion is unfinished; "
            "run the same `sglang-laguna convert` command again to complete it."
        )
