"""What the trellis search needs to know of an expert's inputs."""

from __future__ import annotations

import torch

from sglang_laguna.convert.expert import DenseExpert

_ROWS_AT_ONCE = 16384


def routed_hessians(
    expert: DenseExpert, inputs: torch.Tensor, router_weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The second moments of what gate and up see, and of what down sees."""
    width, hidden = expert.gate.shape
    outer, inner = expert.gate.new_zeros(hidden, hidden), expert.gate.new_zeros(width, width)
    chunks = zip(inputs.split(_ROWS_AT_ONCE), router_weights.split(_ROWS_AT_ONCE), strict=True)
    for rows, weights in chunks:
        x = rows.to(outer)
        # A token's error reaches the layer's output multiplied by its router weight.
        for hessian, seen in ((outer, x), (inner, expert.activation(x))):
            weighted = seen * weights.to(outer)[:, None]
            hessian.addmm_(weighted.mT, weighted)
    return _normalized(outer), _normalized(inner)


def plain_hessians(expert: DenseExpert) -> tuple[torch.Tensor, torch.Tensor]:
    """Hessians that favour no direction, for an expert with too few tokens."""
    width, hidden = expert.gate.shape
    device = expert.gate.device
    return torch.eye(hidden, device=device), torch.eye(width, device=device)


def _normalized(hessian: torch.Tensor) -> torch.Tensor:
    """Scale the mean diagonal to one: exllamav3 quietly ignores a Hessian that is very small."""
    mean = hessian.diagonal().mean()
    return torch.eye(len(hessian), device=hessian.device) if mean == 0 else hessian / mean
