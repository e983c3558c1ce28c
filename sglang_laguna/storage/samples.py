"""A few bytes of many tensors, which tell two models apart at little cost."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_file import DerivedTensor, StoredTensor, TensorFile, TensorInfo

_SAMPLE_BYTES = 256


def sampled_digest(tensors: Iterable[StoredTensor]) -> bytes:
    """Of the middle of each tensor, in their order. It does not depend on where they lie."""
    by_file: dict[Path, list[tuple[int, TensorInfo]]] = defaultdict(list)
    parts = (it.sources if isinstance(it, DerivedTensor) else (it,) for it in tensors)
    for place, stored in enumerate(stored for part in parts for stored in part):
        by_file[stored.path].append((place, stored.info))
    samples = {}
    for path, held in by_file.items():
        with errors_at(path), TensorFile(path) as file:
            for place, (_, _, nbytes, offset) in held:
                count = min(nbytes, _SAMPLE_BYTES)
                samples[place] = file.bytes_at(offset + (nbytes - count) // 2, count)
    return hashlib.sha256(b"".join(samples[place] for place in sorted(samples))).digest()
