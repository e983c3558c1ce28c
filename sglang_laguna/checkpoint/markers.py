"""What `convert` leaves in a folder to say what it is."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_model

if TYPE_CHECKING:
    from sglang_laguna.storage.tensor_folder import TensorFolder

# In config.json, so that other backends can refuse the checkpoint by name.
CONFIG_KEY = "laguna_hybrid"
UNFINISHED_MARKER = "laguna-conversion-unfinished"
# Version 1 is the published layout. A pack says the lowest version that can read it.
EXPERTS_ONLY_VERSION = 2
PACKED_LINEARS_VERSION = 3  # a reader of 2 would undo exllamav3's folds, which ours lack
PAIR_VERSION = 4  # some matrix has the pair codebook
NEWEST_VERSION = PAIR_VERSION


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


def refuse_mixed_conversions(tensors: TensorFolder, described: object) -> None:
    """Two conversions of one model have shards of the same names, with the same tensors."""
    ids = {path: tensors.metadata[path].get("conversion_id") for path in tensors.shards}
    if not (counts := Counter(filter(None, ids.values()))):
        return
    usual = described if described in list(counts) else counts.most_common(1)[0][0]
    for path, found in ids.items():
        if found not in (None, usual):
            other = next(it for it in ids if ids[it] == usual)
            raise LagunaError(
                f"{path}: this shard comes from another conversion than {other.name}; "
                "copy the whole folder again."
            )
