"""The ways in which a checkpoint may lie on disk. To add one, list its opener here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.layouts.layout import Opener
from sglang_laguna.checkpoint.layouts.published.layout import PublishedOpener
from sglang_laguna.checkpoint.layouts.sliced import SlicedOpener
from sglang_laguna.checkpoint.layouts.stock import StockOpener

# The first that recognises a folder reads it.
OPENERS: list[type[Opener]] = [SlicedOpener, StockOpener, PublishedOpener]
DESCRIPTION_FILES = [name for opener in OPENERS for name in opener.description_files]


def choose_opener(model_dir: Path, config: Mapping[str, Any]) -> type[Opener]:
    return next(opener for opener in OPENERS if opener.recognises(model_dir, config))


def is_hybrid(model_dir: Path, config: Mapping[str, Any]) -> bool:
    """Whether a folder is meant as a checkpoint of ours, and not as a model to convert."""
    return choose_opener(model_dir, config).is_meant(model_dir)


def ignored_settings(chosen: Opener) -> list[str]:
    """Those that are set, and that only another layout obeys."""
    names = (name for opener in OPENERS for name in opener.settings if name not in chosen.settings)
    return [name for name in names if os.environ.get(name, "").strip()]
