"""Choosing `suh` and `svh`, so that the rotated matrix looks Gaussian to the search."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from sglang_laguna.formats.exl3 import ROTATION

# A block of 128 x 128 may have this much more variance than suits the codebook. Past that its
# outliers are clipped, which costs more than a codebook that is too wide for the other blocks.
_OVERLOAD = 1.3
_LEAST_SHARED = 2.0**-10  # well inside fp16's normal range


def hidden_scales(weights: Iterable[torch.Tensor], rng: torch.Generator) -> torch.Tensor:
    """One fp16 vector that suits all of `weights`, each `[intermediate, hidden]`."""
    total = sum(_levelled(weight).square().mean(0) for weight in weights)
    assert isinstance(total, torch.Tensor)
    sizes = (total / total.mean()).nan_to_num(0).sqrt()
    return _signed(torch.where(sizes == 0, 0, sizes.clamp(min=_LEAST_SHARED)), rng)


def intermediate_scales(
    weight: torch.Tensor, hidden: torch.Tensor, deviation: float, rng: torch.Generator
) -> torch.Tensor:
    """The fp16 vector that, with `hidden`, leaves `weight` that standard deviation."""
    sizes = intermediate_sizes(weight, hidden)
    squares = divided(weight, sizes[:, None] * hidden).square()
    blocks = squares.unflatten(1, (-1, ROTATION)).unflatten(0, (-1, ROTATION))
    variances = blocks.mean((1, 3))
    level = torch.maximum(variances.mean(1), variances.amax(1) / _OVERLOAD).sqrt()
    return _signed(sizes * level.repeat_interleave(ROTATION) / deviation, rng)


def intermediate_sizes(weight: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    return _row_sizes(divided(weight, hidden))[:, 0]


def divided(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """A channel without weights has a scale of zero, so that it decodes to exactly nothing."""
    return torch.where(scales == 0, 0, weight / scales)


def _levelled(weight: torch.Tensor) -> torch.Tensor:
    return divided(weight, _row_sizes(weight))


def _row_sizes(weight: torch.Tensor) -> torch.Tensor:
    return weight.square().mean(1, keepdim=True).sqrt()


def _signed(sizes: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    signs = torch.randint(2, sizes.shape, generator=rng) * 2 - 1
    return (sizes * signs.to(sizes.device)).half()
