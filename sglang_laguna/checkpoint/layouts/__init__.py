"""The ways in which a checkpoint may lie on disk. To add one, write its class and list it here."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.layouts.layout import Layout
from sglang_laguna.checkpoint.layouts.published.layout import PublishedLayout
from sglang_laguna.checkpoint.layouts.published.settings import Settings
from sglang_laguna.checkpoint.layouts.sliced import SlicedLayout
from sglang_laguna.checkpoint.layouts.stock import StockLayout

# The first that recognises a folder reads it.
LAYOUTS: list[type[Layout]] = [SlicedLayout, StockLayout, PublishedLayout]
DESCRIPTION_FILES = [name for layout in LAYOUTS for name in layout.description_files]


def is_hybrid(model_dir: Path, config: Mapping[str, Any]) -> bool:
    """Whether a folder is meant as a checkpoint of ours, and not as a model to convert."""
    if choose_layout(model_dir, config) is not PublishedLayout:
        return True
    return Settings.from_environment().names_tail or bool(Settings().maps(model_dir))


def choose_layout(model_dir: Path, config: Mapping[str, Any]) -> type[Layout]:
    return next(layout for layout in LAYOUTS if layout.recognises(model_dir, config))
