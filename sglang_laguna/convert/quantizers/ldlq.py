"""Block LDLQ with a Hessian on either side: each tile makes up for the errors before it.

The loss is `trace(E' H E G)` for an error `E` of shape `[in, out]`. With `H = U D U'` and
`G = V C V'`, where `U` and `V` are block upper triangular with identities on their diagonals, it is
a sum over the tiles of `U' E V`. Such a tile is the tile's own error plus terms from the tiles
above and to the left. So a whole anti-diagonal can be searched at once, with those terms added.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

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
    wave: int = 1,
    steps: int = TILE * TILE,
) -> torch.Tensor:
    """Code a stack `[count, in, out]`, and return states `[count, in / 16, out / 16, steps]`.

    `quantize` takes tiles `[n, 16, 16]`, and returns their coded values and their states. It is
    fastest if `n` is just under a multiple of `wave`.
    """
    count, rows, columns = len(inner), inner.shape[1] // TILE, inner.shape[2] // TILE
    tiles = inner.reshape(count, rows, TILE, columns, TILE)
    states = inner.new_empty(count, rows, columns, steps, dtype=torch.int32)
    # What goes by tile column is kept in reverse, so that an anti-diagonal is a slice of each.
    errors = inner.new_zeros(rows, count, TILE, columns, TILE)  # E
    passed = inner.new_zeros(columns, count, rows, TILE, TILE)  # E V
    from_above = torch.stack([side.weights for side in inputs], 1)
    from_left = torch.stack([side.weights.flip(0) for side in outputs], 1) if outputs else None

    def fed_back(run: _Run) -> tuple[torch.Tensor, torch.Tensor]:
        """What the tiles should be for the errors to their left, and for all errors."""
        row, column = run.places(inner.device)
        shift = columns - 1 - run.diagonal
        by_row, by_column = slice(run.first, run.end), slice(run.first + shift, run.end + shift)
        wanted = tiles[:, row, :, column]
        if from_left is not None:
            done = run.diagonal - run.first + 1
            before = errors[by_row, :, :, :done].flatten(3)
            wanted = wanted + before @ from_left[by_column, :, :, : done * TILE].mT
        above = passed[by_column, :, : run.end].flatten(2, 3)
        return wanted, wanted + from_above[by_row, :, :, : run.end * TILE] @ above

    for runs in _schedule(rows, columns, count, wave):
        parts = ((*run.places(inner.device), *fed_back(run)) for run in runs)
        row, column, wanted, targets = map(torch.cat, zip(*parts, strict=True))
        values, found = quantize(targets.flatten(0, 1))
        values = values.view_as(wanted)
        errors[row, :, :, column] = tiles[:, row, :, column] - values
        passed[columns - 1 - column, :, row] = wanted - values
        states[:, row, column] = found.view(len(row), count, -1).transpose(0, 1)
    return states


class _Run(NamedTuple):
    """Tiles of one anti-diagonal, by their rows."""

    diagonal: int
    first: int
    end: int

    def places(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        row = torch.arange(self.first, self.end, device=device)
        return row, self.diagonal - row


def _schedule(rows: int, columns: int, count: int, wave: int) -> Iterator[list[_Run]]:
    """Tiles that do not depend on one another, as many as fill whole waves in `count` matrices.

    What is left of an anti-diagonal goes with the rows above it in the next.
    """

    def whole(diagonal: int) -> _Run:
        return _Run(diagonal, max(0, diagonal - columns + 1), min(rows, diagonal + 1))

    left = whole(0)
    while left.first < left.end:
        following, own = whole(left.diagonal + 1), left.end - left.first
        ready = own + max(0, left.first - following.first)
        taken = (ready * count // wave * wave // count) or ready
        if taken < own:
            yield [left._replace(end=left.first + taken)]
            left = left._replace(first=left.first + taken)
        else:
            ahead = following.first + taken - own
            yield [left, following._replace(end=ahead)] if taken > own else [left]
            left = following._replace(first=ahead)
            if left.first == left.end:
                left = whole(left.diagonal + 1)
