"""A trellis without a marker is 3inst, and so is one that has lost its marker."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.stored import StoredMatrix
from sglang_laguna.formats.codebooks import CODEBOOKS, MUL1, PAIR, THREE_INST
from sglang_laguna.storage.fields import as_word
from sglang_laguna.storage.files import INDEX_LIMITS, read_json

# exllamav3 lists each module's tensors there.
STORAGE_FILE = "quantization_config.json"
_MARKED = [name for name in CODEBOOKS if name != THREE_INST.name]


def described_codebook(description: Mapping[str, Any]) -> str | None:
    """Older descriptions have a flag, or the multiplier, under the codebook's name."""
    if named := as_word(description.get("codebook")):
        return named
    for name in _MARKED:
        if description.get(f"{name}_multiplier") or as_word(str(description.get(name))) == "true":
            return name
    return None


def check_markers(matrices: Iterable[StoredMatrix], described: set[str], model_dir: Path) -> None:
    """Where `described` has only codebooks with markers, the pack must show that it mixes them."""
    if not described or not described <= set(_MARKED):
        return
    if PAIR.name in described:  # such a pack has mul1 at the rates that pair lacks
        described = described | {MUL1.name}
    unmarked, seen = [], set()
    for matrix in matrices:
        if matrix.marker:
            seen.add(matrix.marker.name.rpartition(".")[2])
        else:
            unmarked.append(matrix.tensors[0])
    storage = _storage(model_dir) if unmarked else {}
    for trellis in unmarked:
        module = trellis.name.rpartition(".")[0]
        entry = storage.get(module)
        listed = entry.get("stored_tensors") if isinstance(entry, dict) else None
        if isinstance(listed, dict) and trellis.name in listed:
            source, lost = STORAGE_FILE, [name for name in _MARKED if f"{module}.{name}" in listed]
        else:
            source, lost = "config.json", sorted(described) if seen <= described else []
        if lost:
            raise trellis.fault(
                f"has no marker, which means 3inst, but {source} says {lost[0]}; "
                "fetch the pack again."
            )


def _storage(model_dir: Path) -> dict[str, Any]:
    path = model_dir / STORAGE_FILE
    storage = read_json(path, INDEX_LIMITS).get("tensor_storage") if path.exists() else None
    return storage if isinstance(storage, dict) else {}
