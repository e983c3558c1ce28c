"""The check that every output passes before it is timed."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from sglang_laguna.bench.workload import Batch
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.reference import reference_moe

# Enough that every expert is almost surely among the checked routes.
_CHECKED_ROWS = 256


class WrongOutput(Exception):
    pass


def expected_rows(
    weights: LayerWeights, groups: Sequence[list[Batch]], options: MoeOptions
) -> list[torch.Tensor]:
    """For each group of batches, the reference's answer at the rows that `check` looks at."""
    samples = [
        Batch(sample(batch.x), sample(batch.weights), sample(batch.ids))
        for group in groups
        for batch in group
    ]
    # One call for all groups, since the reference spends its time on decoding the experts.
    answer = reference_moe(
        torch.cat([it.x for it in samples]),
        torch.cat([it.weights for it in samples]),
        torch.cat([it.ids for it in samples]),
        weights,
        options,
    )
    sizes = [sum(min(len(batch.x), _CHECKED_ROWS) for batch in group) for group in groups]
    return list(answer.split(sizes))


def check(outputs: Sequence[torch.Tensor], expected: torch.Tensor, tolerance: float) -> float:
    """The relative L2 error. It may be `tolerance` overall, and twice that in any row."""
    if any(out.dtype != torch.bfloat16 for out in outputs):
        raise WrongOutput("the output is not bfloat16")
    if not torch.stack([out.isfinite().all() for out in outputs]).all():
        raise WrongOutput("the output is not finite")
    overall, worst_row = relative_errors(torch.cat([sample(out) for out in outputs]), expected)
    if not (overall <= tolerance and worst_row <= 2 * tolerance):
        raise WrongOutput(f"relative error {overall:.2g} overall, {worst_row:.2g} in the worst row")
    return overall


def relative_errors(out: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """In the L2 norm: overall, and of the worst row."""
    errors, norms = (out.double() - expected).norm(dim=-1), expected.double().norm(dim=-1)
    tiny = torch.finfo(torch.float64).tiny
    overall = errors.norm() / norms.norm().clamp(min=tiny)
    return overall.item(), (errors / norms.clamp(min=tiny)).max().item()


def sample(rows: torch.Tensor) -> torch.Tensor:
    """Evenly spaced rows, the first and the last among them."""
    if len(rows) <= _CHECKED_ROWS:
        return rows
    steps = torch.arange(_CHECKED_ROWS, device=rows.device)
    return rows[steps * (len(rows) - 1) // (_CHECKED_ROWS - 1)]
