"""A model of the encoder, which gives a matrix the error that it would have without any search.

The search's error is taken to be white noise, as strong as the real search leaves in a block of
that variance. The scales, the rotations and LDLQ's feedback, which shape it, are the encoder's own.
"""

from __future__ import annotations

from enum import StrEnum
from functools import cache, lru_cache

import numpy as np
import torch

from sglang_laguna.convert.quantizers.cpu_search import cpu_search
from sglang_laguna.convert.quantizers.distortion import best_deviation, unbiased_distortion
from sglang_laguna.convert.quantizers.ldlq import Feedback
from sglang_laguna.convert.quantizers.scales import divided, intermediate_scales, intermediate_sizes
from sglang_laguna.convert.quantizers.trellis import Task, gain, rotated_feedback, shrinkage
from sglang_laguna.convert.sources.expert import Side
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import ROTATION, TILE, rotate

# Of a block, over the variance that the codebook is scaled for.
_VARIANCES = (0.1, 0.3, 0.5, 0.7, 0.85, 1.0, 1.15, 1.3, 1.6, 2.5)
_TILES = 64
_SENSITIVITY_FLOOR = 0.02  # exllamav3's


class Scales(StrEnum):
    USUAL = "usual"
    BY_BLOCK = "by block"  # an expert also has a factor for each 128 hidden channels
    BY_HESSIAN = "by Hessian"  # the outputs' vector heeds their Hessian's diagonal


def modelled(task: Task, bits: float, scales: Scales = Scales.USUAL, seed: int = 0) -> torch.Tensor:
    """The weight as it would decode. One task and seed draw the same noise under any recipe."""
    rng = torch.Generator().manual_seed(task.seed + (seed << 24))
    suh, svh = _scales(task, scales)
    inputs, outputs = _feedback(task.hessians.inputs, _key(suh)), None
    if task.hessians.outputs is not None:
        outputs = _feedback(task.hessians.outputs, _key(svh))
    # The search also sees the errors that are fed back, and the codebook is widened for them.
    widening = 1 + distortion(bits) * (inputs.growth * (outputs.growth if outputs else 1) - 1)
    variances = _blocks(divided(task.weight, svh[:, None] * suh).square()).mean((1, 3))
    strength = (widening * _noise_variance(variances / widening + widening - 1, bits)).sqrt()
    noise = torch.randn(task.weight.shape, generator=rng)
    _blocks(noise).mul_(strength[:, None, :, None])
    for feedback in (inputs, outputs):
        noise = rotate(_shaped(noise, feedback).contiguous()).mT
    return (task.weight + noise * svh[:, None] * suh) * shrinkage(Trellis(bits, MUL1))


def distortion(bits: float) -> float:
    return unbiased_distortion(Trellis(bits, MUL1))


def _scales(task: Task, kind: Scales) -> tuple[torch.Tensor, torch.Tensor]:
    """`suh` and `svh`, for a codebook with a deviation of one."""
    assert task.shared is not None
    weight, hidden = task.side.by_hidden(task.weight), task.shared.float()
    if kind == Scales.BY_BLOCK:
        levelled = divided(weight, intermediate_sizes(weight, hidden)[:, None] * hidden)
        factors = _blocks(levelled.square()).mean((0, 1, 3)).sqrt()
        hidden = hidden * factors.repeat_interleave(ROTATION)
    if kind == Scales.BY_HESSIAN and task.side == Side.DOWN:
        hidden = _by_hessian(hidden, task)
    own = intermediate_scales(weight, hidden, 1, torch.Generator().manual_seed(task.seed)).float()
    if kind == Scales.BY_HESSIAN and task.side == Side.FRONT:
        own = _by_hessian(own, task)
    return task.side.inputs_and_outputs(hidden, own)


def _by_hessian(scales: torch.Tensor, task: Task) -> torch.Tensor:
    """As in exllamav3: the fourth root of a channel's variance over its sensitivity."""
    assert task.hessians.outputs is not None
    diagonal = task.hessians.outputs.diagonal()
    wanted = (scales.square() / (diagonal / diagonal.mean() + _SENSITIVITY_FLOOR)) ** 0.25
    level = divided(scales, wanted).square().view(-1, ROTATION).mean(1).sqrt()
    return scales.sign() * wanted * level.repeat_interleave(ROTATION)


@lru_cache(24)
def _feedback(hessian: torch.Tensor, scales: tuple[float, ...]) -> Feedback:
    """Factorizing is most of the work, and recipes that agree on both arguments share it."""
    return rotated_feedback(hessian, torch.tensor(scales))


def _key(scales: torch.Tensor) -> tuple[float, ...]:
    return tuple(scales.tolist())


def _shaped(noise: torch.Tensor, feedback: Feedback | None) -> torch.Tensor:
    """The error that LDLQ along the last axis leaves, if the search's own is `noise`."""
    if feedback is None:
        return noise
    upper = feedback.weights.flatten(0, 1).mT
    return torch.linalg.solve_triangular(upper, noise, upper=True, left=False, unitriangular=True)


def _blocks(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.unflatten(1, (-1, ROTATION)).unflatten(0, (-1, ROTATION))


def _noise_variance(variances: torch.Tensor, bits: float) -> torch.Tensor:
    curve = _search_curve(bits)
    found = np.interp(variances.log(), np.log(_VARIANCES), curve)
    return torch.from_numpy(found).float().exp() * distortion(bits)


@cache
def _search_curve(bits: float) -> torch.Tensor:
    """The logarithm of the real search's error at each of `_VARIANCES`, over that at one."""
    encoding, rng = Trellis(bits, MUL1), torch.Generator().manual_seed(0)
    tiles = torch.randn(_TILES, TILE * TILE, generator=rng) * best_deviation(encoding)
    aimed = torch.tensor(_VARIANCES).sqrt()[:, None, None] * tiles
    coded = MUL1.values().float()[cpu_search(aimed.flatten(0, 1), encoding)].view_as(aimed)
    errors = (coded - aimed / gain(encoding)).square().mean((1, 2))
    return (errors / errors[_VARIANCES.index(1)]).log()
