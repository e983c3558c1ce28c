"""Finding out whether a layer's routed `up_proj` was stored divided by 128.

exllamav3 does that for some models, to stay within fp16, and records it nowhere. Other tools do
not. A trained gate and up are of about one magnitude, so their ratio tells.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cache
from statistics import median

import numpy as np

from sglang_laguna.checkpoint.stored import StoredExpert, StoredMatrix
from sglang_laguna.checkpoint.trellis import read_vector
from sglang_laguna.checkpoint.values import check_scales
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import Codebook
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.storage.fields import as_number, wrong

UP_SCALE = "LAGUNA_HYBRID_UP_SCALE"
_SCALES = (1, 128)
_NEAR = 4  # as a factor, either way


def forced_up_scale() -> int | None:
    if not (text := os.environ.get(UP_SCALE, "").strip()):
        return None
    if (scale := as_number(text, UP_SCALE)) not in _SCALES:
        raise wrong(UP_SCALE, text, "1 or 128")
    return int(scale)


def measure_up_scale(where: str, experts: Iterable[StoredExpert], width: int) -> int:
    """What must multiply up in these trellis experts. Every rank gets the same answer."""
    magnitudes = [[_magnitude(m, width) for m in expert[0].matrices[:2]] for expert in experts]
    ratios = [gate / up for gate, up in magnitudes if gate and up]
    if not ratios:
        return 1
    seen = {scale for scale in _SCALES for ratio in ratios if _is_near(ratio, scale)}
    if len(seen) == 1 and _is_near(median(ratios), scale := seen.pop()):
        return scale
    raise LagunaError(
        f"{where}: the experts' gate is {median(ratios):.3g} times as large as their up (from "
        f"{min(ratios):.3g} to {max(ratios):.3g}), so it is unclear whether up was stored divided "
        f"by 128. Set {UP_SCALE} to 128 if exllamav3's converter wrote this checkpoint, else to 1."
    )


def _is_near(ratio: float, scale: int) -> bool:
    return 1 / _NEAR <= ratio / scale <= _NEAR


def _magnitude(matrix: StoredMatrix, width: int) -> float:
    """The weights' root mean square, which the rotations keep."""
    assert isinstance(matrix.encoding, Trellis)
    product = _deviation(matrix.encoding.codebook)
    for stored, real in zip(matrix.tensors[1:], (None, width), strict=True):
        vector = read_vector(stored).numpy()[:real]
        check_scales(stored, vector)
        product *= float(np.square(vector, dtype=np.float32).mean()) ** 0.5
    return product


@cache
def _deviation(codebook: Codebook) -> float:
    return float(codebook.values().float().std())
