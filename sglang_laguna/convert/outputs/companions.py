"""The source's files that go with its weights: the tokenizer, templates, code and legal texts."""

from __future__ import annotations

import shutil
from pathlib import Path

from sglang_laguna.checkpoint.layouts.published.tier_map import map_name
from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT_FILE
from sglang_laguna.storage.checksums import CHECKSUMS_NAME
from sglang_laguna.storage.files import replacing
from sglang_laguna.storage.hub import COMPANIONS, EXTRA_TEMPLATES


def _in_any_case(pattern: str) -> str:
    """The hub's patterns, like a folder's, tell cases apart."""
    return "".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in pattern)


_LEGAL_WORDS = ("license", "licence", "notice", "policy", "copying", "copyright", "terms")
LEGAL_FILES = tuple(map(_in_any_case, (*(f"*{word}*" for word in _LEGAL_WORDS), "licenses/*")))
# A policy may also be a network.
WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx")
_LEFT_OUT = (
    *WEIGHT_FILES,
    "config.json",
    MODELOPT_FILE,
    "*.index.json",
    map_name("*"),
    CHECKSUMS_NAME,
    ".*",
)


def copy_companions(folder: Path, out: Path) -> None:
    patterns = (*COMPANIONS, EXTRA_TEMPLATES, *LEGAL_FILES)
    for path in {path for pattern in patterns for path in folder.glob(pattern)}:
        if path.is_file() and not any(path.match(pattern) for pattern in _LEFT_OUT):
            with replacing(out / path.relative_to(folder)) as partial:
                shutil.copyfile(path, partial)
