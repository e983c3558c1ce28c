"""What `convert` leaves in a folder to say what it is."""

from __future__ import annotations

import os
from pathlib import Path

from sglang_laguna.errors import LagunaError

# In config.json, so that other backends can refuse the checkpoint by name.
CONFIG_KEY = "laguna_hybrid"
UNFINISHED_MARKER = "laguna-conversion-unfinished"


def refuse_unfinished(folder: Path) -> None:
    if os.path.lexists(folder / UNFINISHED_MARKER):
        raise LagunaError(
            f"{folder}: this conversion is unfinished; "
            "run the same `sglang-laguna convert` command again to complete it."
        )
