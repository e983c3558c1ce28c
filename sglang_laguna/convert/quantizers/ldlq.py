"""Block LDLQ with a Hessian on either side: each tile makes up for the errors before it.

The loss is `trace(E' H E G)` for an error `E` of shape `[in, out]`. With `H = U D U'` and
`G = V C V'`, where `U` and `V` are block upper triangular with identities on their diagonals, it is
a sum over the tiles of `U' E V`. Such a tile is the tile's own error plus terms from the tiles
above and to the left. So a whole anti-diagonal is searched at once, with those terms added to it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import TILE

_SAMPLE_STRIDE = 7


@dataclass(frozen=True)
class Feedback:
    weights: torch.Tensor  # `U' - I`, [channels / 16, 16, channels]
    growth: float  # the variance of `E` over that of the search's own error


def feedback(hessian: torch.Tensor) -> Feedback:
    size = len(hessian)
    root = upper_root(hessian).mT.reshape(size // TILE, TILE, size)
    blocks = root.unflatten(2, (-1, TILE)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    unit = torch.linalg.solve_triangular(blocks, root, upper=False).reshape(size, size)
    identity = torch.eye(size, device=hessian.device)
    sample = torch.linalg.solve_triangular(unit, identity[:, ::_SAMPLE_STRIDE], upper=False)
    weights = (unit - identity).view(size // TILE, TILE, size)
    return Feedback(weights, sample.square().sum(0).mean().item())


def upper_root(hessian: torch.Tensor) -> torch.Tensor:
    """The upper triangular `R` with `R R' = hessian`."""
    lower, failed = torch.linalg.cholesky_ex(hessian.flip(0, 1))
    if failed or not lower.diagonal().isfinite().all():
        raise LagunaError("a Hessian is not finite, so the calibration inputs are damaged")
    return lower.flip(0, 1)


def ldlq(
    inner: torch.Tensor,
    inputs: list[Feedback],
    outputs: list[Feedback] | None,
    quantize: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
) -> torch.Tensor:
    """Code a stack `[count, in, out]`, and return states `[count, in / 16, out / 16, 256]`.

    `quantize` takes tiles `[n, 16, 16]`, and returns their coded values and their states.
    """
    count, rows, columns = len(inner), inner.shape[1] // TILE, inner.shape[2] // TILE
    tiles = inner.reshape(count, rows, TILE, columns, TILE)
    states = inner.new_empty(count, rows, columns, TILE * TILE, dtype=torch.int32)
    # What goes by tile column is kept in reverse, so that an anti-diagonal is a slice of each.
    errors = inner.new_zeros(rows, count, TILE, columns, TILE)  # E
    passed = inner.new_zeros(columns, count, rows, TILE, TILE)  # E V
    from_above = torch.stack([side.weights for side in inputs], 1)
    from_left = torch.stack([side.weights.flip(0) for side in outputs], 1) if outputs else None
    for diagonal in range(rows + columns - 1):
        first, end = max(0, diagonal - columns + 1), min(rows, diagonal + 1)
        row = torch.arange(first, end, device=inner.device)
        column, shift = diagonal - row, columns - 1 - diagonal
        by_row, by_column = slice(first, end), slice(first + shift, end + shift)
        wanted = tiles[:, row, :, column]
        if from_left is not None:
            done = diagonal - first + 1
            before = errors[by_row, :, :, :done].flatten(3)
            wanted = wanted + before @ from_left[by_column, :, :, : done * TILE].mT
        above = from_above[by_row, :, :, : end * TILE] @ passed[by_column, :, :end].flatten(2, 3)
        values, found = quantize((wanted + above).flatten(0, 1))
        values = values.view_as(wanted)
        errors[row, :, :, column] = tiles[:, row, :, column] - values
        passed[columns - 1 - column, :, row] = wanted - values
        states[:, row, column] = found.view(len(row), count, -1).transpose(0, 1)
    return states
