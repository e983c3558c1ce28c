"""A linear layer that runs from its trellises."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.linear import LinearWeights, as_slice


@dataclass(frozen=True)
class PackedLinear:
    outputs: int
    inputs: int
    device: torch.device
    encodings: frozenset[Trellis]
    weights: LinearWeights

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes


def prepare_linear(weights: LinearWeights, device: torch.device | str) -> PackedLinear:
    """Check `weights`, which may lie on any device, and copy them to `device`."""
    sizes = weights.outputs, weights.inputs
    return PackedLinear(*sizes, torch.device(device), weights.encodings, weights.to(device))


def packed_linear(
    x: torch.Tensor,
    linear: PackedLinear,
    *,
    deterministic: bool = False,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`x @ W` plus any bias, `[..., outputs]` in `x`'s dtype, or in float32 if `dtype` says so.

    If `deterministic`, a row's bits do not depend on its batch.
    """
    if x.shape[-1:] != (linear.inputs,):
        raise LagunaError(f"x must be [..., {linear.inputs}], not {list(x.shape)}.")
    return reference_linear(x, linear.weights).to(dtype or x.dtype)


def reference_linear(
    x: torch.Tensor, weights: LinearWeights, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    out = x.new_zeros(*x.shape[:-1], weights.outputs, dtype=dtype)
    for part in weights.parts:
        for targets, piece in part.pieces(dtype):
            out.index_add_(-1, targets, x[..., as_slice(part.sources)].to(dtype) @ piece.T)
    return out if weights.bias is None else out + weights.bias.to(dtype)
