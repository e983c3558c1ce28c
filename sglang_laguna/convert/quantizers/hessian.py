"""What the trellis search needs to know of an expert's inputs."""

from __future__ import annotations

import torch

from sglang_laguna.convert.sources.expert import DenseExpert

_ROWS_AT_ONCE = 16384
# The search pushes its error into directions that the tokens did not show. With few tokens for each
# channel those are an accident of the sample, and new text fares worse than with no Hessian at all.
# So damping grows with channels over tokens, and faster for the heavy-tailed activations.
_INPUT_DAMPING, _ACTIVATION_DAMPING = 1.0, 4.0


def routed_hessians(
    expert: DenseExpert, inputs: torch.Tensor, router_weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The damped second moments of what gate and up see, and of what down sees."""
    width, hidden = expert.gate.shape
    outer, inner = expert.gate.new_zeros(hidden, hidden), expert.gate.new_zeros(width, width)
    chunks = zip(inputs.split(_ROWS_AT_ONCE), router_weights.split(_ROWS_AT_ONCE), strict=True)
    for rows, weights in chunks:
        x = rows.to(outer)
        # A token's error reaches the layer's output multiplied by its router weight.
        for hessian, seen in ((outer, x), (inner, expert.activation(x))):
            weighted = seen * weights.to(outer)[:, None]
            hessian.addmm_(weighted.mT, weighted)
    return (
        _damped(outer, _INPUT_DAMPING * hidden / len(inputs)),
        _damped(inner, _ACTIVATION_DAMPING * width / len(inputs)),
    )


def plain_hessians(expert: DenseExpert) -> tuple[torch.Tensor, torch.Tensor]:
    """Hessians that favour no direction, for an expert with too few tokens."""
    width, hidden = expert.gate.shape
    device = expert.gate.device
    return torch.eye(hidden, device=device), torch.eye(width, device=device)


def _damped(hessian: torch.Tensor, damping: float) -> torch.Tensor:
    """Scale the mean diagonal to one, since exllamav3 ignores a very small Hessian, and damp it."""
    mean = hessian.diagonal().mean()
    scaled = hessian if mean == 0 else hessian / mean
    scaled.diagonal().add_(damping)
    return scaled
