"""The source's files that go with its weights: the tokenizer, templates, code and legal texts.

Whatever else lies in its folder may be private, and the result may be uploaded.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_imports

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import copy_file, read_json
from sglang_laguna.storage.hub import EXTRA_TEMPLATES


def _in_any_case(pattern: str) -> str:
    """The hub's patterns, like a folder's, tell cases apart."""
    return "".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in pattern)


_LEGAL_WORDS = ("license", "licence", "notice", "policy", "copying", "copyright", "terms")
LEGAL_FILES = tuple(map(_in_any_case, (*(f"*{word}*" for word in _LEGAL_WORDS), "licenses/*")))
# A policy may also be a network, or data.
WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx")
_DATA = re.compile(r".*\.(jsonl?|ndjson|parquet|arrow|[ct]sv|ya?ml|log|py|gz|zst|xz|bz2|zip)")
# These words name a legal text only among words like them, as `search_terms.txt` does not.
_COMMON_WORDS = {"policy", "terms"}
_LEGAL_COMPANY = re.compile(
    r"(acceptable|prohibited|use|usage|of|and|service|conditions|model|privacy|[0-9]+)"
)
_NEEDED = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.tiktoken", "tiktoken.model"),
    *("tokenizer.model", "spiece.model", "sentencepiece*.model", "generation_config.json"),
    *("*processor_config.json", "chat_template*.json", "chat_template*.jinja", EXTRA_TEMPLATES),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
)


def find_companions(folder: Path, private: Path | None) -> list[Path]:
    """From `folder`. The `private` file is never one, whatever its name."""
    found = set(_matches(folder, _NEEDED)) | set(filter(_is_legal, _matches(folder, LEGAL_FILES)))
    found |= _code(folder, [folder / "config.json", *found])
    hidden = private.resolve() if private else None
    return sorted(path.relative_to(folder) for path in found if path.resolve() != hidden)


def copy_companions(folder: Path, companions: Collection[Path], out: Path) -> None:
    for name in companions:
        copy_file(folder / name, out / name)


def _matches(folder: Path, patterns: Iterable[str]) -> Iterator[Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return (path for path in paths if path.is_file() and not path.name.startswith("."))


def _is_legal(path: Path) -> bool:
    if _DATA.fullmatch(path.name.lower()) or any(map(path.match, WEIGHT_FILES)):
        return False
    if path.parent.name.lower() == "licenses":
        return True
    if any(word in path.name.lower() for word in _LEGAL_WORDS if word not in _COMMON_WORDS):
        return True
    words = set(re.findall("[a-z0-9]+", path.stem.lower())) - _COMMON_WORDS
    return path.suffix.lower() != ".txt" or all(map(_LEGAL_COMPANY.fullmatch, words))


def _code(folder: Path, files: list[Path]) -> set[Path]:
    """The modules that these files name under `auto_map`, and all that those import."""
    modules = {path.stem: path for path in _matches(folder, ["*.py"])}
    wanted = [path.stem for path in files if path.suffix == ".py"]
    for path in (path for path in files if path.name.endswith("config.json")):
        with suppress(LagunaError):
            wanted += re.findall(r"(\w+)\.\w+", str(read_json(path).get("auto_map")))
    found: set[Path] = set()
    while wanted:
        if (module := modules.get(wanted.pop())) and module not in found:
            found.add(module)
            with suppress(UnicodeError):
                wanted += get_relative_imports(module)
    return found
