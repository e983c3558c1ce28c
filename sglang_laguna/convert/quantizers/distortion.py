"""The encodings that `convert` can write, and how well the search codes Gaussian tiles in each."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from sglang_laguna.formats.codebooks import MUL1, PAIR, Codebook
from sglang_laguna.formats.encodings import Trellis


class _Fit(NamedTuple):
    distortion: float  # the share of the tiles' variance that the search leaves as error
    headroom: float  # the codebook's deviation over theirs; high rates need room for outliers


_SINGLES: dict[float, _Fit] = {
    1: _Fit(0.274, 0.9),
    1.5: _Fit(0.138, 0.96),
    2: _Fit(0.0691, 1.0),
    2.5: _Fit(0.0349, 1.04),
    3: _Fit(0.0176, 1.05),
    3.5: _Fit(8.95e-3, 1.09),
    4: _Fit(4.55e-3, 1.11),
    5: _Fit(1.2e-3, 1.2),
    6: _Fit(3.15e-4, 1.27),
    7: _Fit(8.4e-5, 1.33),
    8: _Fit(2.2e-5, 1.38),
}
_PAIRS: dict[float, _Fit] = {
    1.5: _Fit(0.137, 0.97),
    2: _Fit(0.0704, 1.03),
    2.5: _Fit(0.036, 1.07),
    3: _Fit(0.0185, 1.12),
    3.5: _Fit(9.6e-3, 1.15),
    4: _Fit(5.0e-3, 1.2),
}


def encoding_at(bits: float, codebook: Codebook) -> Trellis:
    """At a rate that `codebook` lacks, it is mul1."""
    return Trellis(bits, codebook if bits in codebook.rates else MUL1)


def distortion(encoding: Trellis) -> float:
    return _fits(encoding.codebook)[encoding.bits].distortion


def unbiased_distortion(encoding: Trellis) -> float:
    """That of coded values that are scaled up until they no longer fall short on average."""
    return distortion(encoding) / (1 - distortion(encoding))


@cache
def best_deviation(encoding: Trellis) -> float:
    """The standard deviation of the tiles that the search codes best."""
    headroom = _fits(encoding.codebook)[encoding.bits].headroom
    return encoding.codebook.values().float().std().item() / headroom


def _fits(codebook: Codebook) -> dict[float, _Fit]:
    return _PAIRS if codebook == PAIR else _SINGLES
