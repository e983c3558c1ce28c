"""Where this host keeps what it would be slow to make again."""

from __future__ import annotations

import os
from pathlib import Path

from sglang_laguna.storage.files import user_path

CACHE_SETTING = "LAGUNA_HYBRID_CACHE_DIR"


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return user_path(os.environ.get(CACHE_SETTING) or f"{caches}/sglang-laguna")
