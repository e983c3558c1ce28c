"""MiMo-V2's class builds both of its towers or neither, and its packs usually lack the audio one.

It goes by `audio_config`, and the rest of SGLang by `language_model_only`. With the first alone, a
server would take images and answer without looking at them. So the two are set together.
"""

from __future__ import annotations

import json
import logging

from sglang_laguna.backend import NAME
from sglang_laguna.checkpoint.hybrid import Checkpoint

_TEXT_ONLY = {"language_model_only": True, "audio_config": None}


def text_only_overrides(checkpoint: Checkpoint, given: str) -> str | None:
    """What `--json-model-override-args` must be instead of `given`, if it must change."""
    folder = checkpoint.spec.family.audio_folder
    if not (folder and {"vision_config", "audio_config"} <= checkpoint.config.keys()):
        return None
    config = checkpoint.config | (overrides := json.loads(given))
    has_both = config["vision_config"] is not None and config["audio_config"] is not None
    if has_both and not config.get("language_model_only"):
        if not (missing := _missing_audio(checkpoint, folder)):
            return None
        logging.getLogger(__name__).warning(
            "%s: %s lacks %s, without which SGLang builds neither tower: serving text alone.",
            NAME,
            checkpoint.model_dir,
            missing,
        )
    return json.dumps(overrides | _TEXT_ONLY)


def _missing_audio(checkpoint: Checkpoint, folder: str) -> str | None:
    layout = checkpoint.layout
    if layout.opened and not any("speech_embeddings" in name for name in layout.other_names):
        return "the audio weights"
    # From a hub, SGLang downloads the folder itself.
    is_there = checkpoint.snapshot or (checkpoint.model_dir / folder).is_dir()
    return None if is_there else f"the source's {folder}/"
