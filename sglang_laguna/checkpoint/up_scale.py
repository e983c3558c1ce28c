"""Finding out whether a layer's routed `up_proj` was stored divided by 128.

exllamav3 does that for some models, to stay within fp16, and records it nowhere. Other tools do
not. A trained gate and up are of about one magnitude, so their ratio tells.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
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
DIVISOR = 128
_SCALES = (1, DIVISOR)
_NEAR = 4  # as a factor, either way


def forced_up_scale() -> int | None:
    if not (text := os.environ.get(UP_SCALE, "").strip()):
        return None
    if (scale := as_number(text, UP_SCALE)) not in _SCALES:
        raise wrong(UP_SCALE, text, "1 or 128")
    return int(scale)


def decide_up_scales(where: str, ratios: Mapping[int, Sequence[float]]) -> dict[int, int]:
    """What must multiply up in each layer, given its experts' `ratios` of gate to up."""
    forced = forced_up_scale()
    clear = {layer: scale for layer, it in ratios.items() if (scale := clear_up_scale(it))}
    first = {scale: layer for layer, scale in reversed(clear.items())}
    if len(first) > 1:
        raise LagunaError(
            f"{where}: up is stored divided by 128 in layer {first[DIVISOR]}, but not in "
            f"layer {first[1]}, so the shards come from two conversions; fetch the pack again."
        )
    for scale, layer in first.items():
        if forced not in (None, scale):
            raise LagunaError(
                f"{where}, layer {layer}: {UP_SCALE} is {forced}, but the experts' gate is "
                f"{median(ratios[layer]):.3g} times as large as their up, which means {scale}; "
                "unset it."
            )
    for layer, found in ratios.items():
        if found and layer not in clear and not forced:
            raise LagunaError(
                f"{where}, layer {layer}: the experts' gate is {median(found):.3g} times as large "
                f"as their up (from {min(found):.3g} to {max(found):.3g}), so it is unclear "
                f"whether up was stored divided by 128. Set {UP_SCALE} to 128 if exllamav3's "
                "converter wrote this checkpoint, else to 1."
            )
    return dict.fromkeys(ratios, forced or next(iter(first), 1))


def clear_up_scale(ratios: Sequence[float]) -> int | None:
    seen = {scale for scale in _SCALES for ratio in ratios if _is_near(ratio, scale)}
    return scale if len(seen) == 1 and _is_near(median(ratios), scale := seen.pop()) else None


def gate_to_up(experts: Iterable[StoredExpert], width: int) -> list[float]:
    """Of trellis experts. Every rank gets the same answer."""
    magnitudes = [[_magnitude(m, width) for m in expert[0].matrices[:2]] for expert in experts]
    return [gate / up for gate, up in magnitudes if gate and up]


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
