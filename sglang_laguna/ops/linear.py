"""A linear layer that runs from its trellises."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.linear import DROPPED, LinearWeights, PlainPart, TrellisPart, as_slice
from sglang_laguna.ops.checks import check_dtype, check_linear, resolve_device
from sglang_laguna.ops.linear_kernels import (
    LinearKernels,
    expect_linear_encodings,
    linear_kernels_for,
)
from sglang_laguna.ops.linear_schedule import SCRATCH_BYTES
from sglang_laguna.ops.packed_parts import MAX_PARTS, PackedParts, pack_parts
from sglang_laguna.ops.reference import reference_linear

__all__ = [
    "SCRATCH_BYTES",
    "PackedLinear",
    "expect_linear_encodings",
    "packed_linear",
    "prepare_linear",
]


@dataclass(frozen=True)
class KernelWeights:
    """A `LinearWeights` in the kernels' byte order."""

    kernels: LinearKernels | None  # none where every part is plain
    pieces: tuple[PackedParts | PlainPart, ...]
    bias: torch.Tensor | None
    adds: bool  # some column has several parts; the pieces then hold no bias
    has_gaps: bool  # some column has none

    @property
    def nbytes(self) -> int:
        held = (it.weight if isinstance(it, PlainPart) else it for it in self.pieces)
        return sum(it.nbytes for it in (*held, self.bias) if it is not None)


@dataclass(frozen=True)
class PackedLinear:
    """Packed for the kernels on a GPU; as stored on the CPU, where the reference runs."""

    outputs: int
    inputs: int
    device: torch.device
    encodings: frozenset[Trellis]
    weights: KernelWeights | LinearWeights

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes


def prepare_linear(weights: LinearWeights, device: torch.device | str) -> PackedLinear:
    """Check `weights`, which may lie on any device, and copy them to `device`."""
    device = resolve_device(device)
    if device.type == "cuda":
        linear = pack_linear(weights, device)
        # The kernels fetch weights without waiting for the kernel before them.
        torch.cuda.synchronize(device)
        return linear
    check_linear(weights)
    sizes = weights.outputs, weights.inputs
    return PackedLinear(*sizes, device, weights.encodings, weights.compact().to(device))


def pack_linear(weights: LinearWeights, device: torch.device) -> PackedLinear:
    check_linear(weights)
    writers = torch.zeros(weights.outputs, dtype=torch.int32, device="cpu")
    for part in weights.parts:
        if isinstance(part, PlainPart):
            writers[as_slice(part.targets)] += 1
        else:
            writers[part.targets[part.targets != DROPPED].cpu()] += 1
    adds, has_gaps = bool((writers > 1).any()), bool((writers == 0).any())
    bias = None if weights.bias is None else weights.bias.to(device, torch.float32, copy=True)
    pieces = tuple(_pieces(replace(weights, bias=None if adds else bias), adds, device))
    kernels = linear_kernels_for(device, weights.encodings) if weights.encodings else None
    packed = KernelWeights(kernels, pieces, bias, adds, has_gaps)
    return PackedLinear(weights.outputs, weights.inputs, device, weights.encodings, packed)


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
    _check_call(x, linear, dtype := dtype or x.dtype)
    weights = linear.weights
    if isinstance(weights, LinearWeights):
        exact = torch.promote_types(x.dtype, torch.float32)
        return reference_linear(x, weights, exact).to(dtype)
    check_dtype(x.dtype)
    rows = x.detach().reshape(-1, linear.inputs)
    out = rows.new_empty(len(rows), linear.outputs, dtype=dtype)
    if out.numel():
        with torch.cuda.device_of(x):
            (_add_pieces if weights.adds else _write_pieces)(rows, weights, out, deterministic)
    return out.view(*x.shape[:-1], linear.outputs)


def _write_pieces(
    x: torch.Tensor, weights: KernelWeights, out: torch.Tensor, deterministic: bool
) -> None:
    bias = weights.bias
    if weights.has_gaps:
        out[:] = 0 if bias is None else bias
    for piece in weights.pieces:
        sources = x if len(piece.sources) == x.shape[1] else x[:, as_slice(piece.sources)]
        if isinstance(piece, PlainPart):
            columns = as_slice(piece.targets)
            own_bias = None if bias is None else bias[columns].to(x.dtype)
            out[:, columns] = torch.nn.functional.linear(
                sources, piece.weight.to(x.dtype), own_bias
            )
        else:
            assert weights.kernels
            weights.kernels.multiply(sources, piece, bias, out, deterministic)


def _add_pieces(
    x: torch.Tensor, weights: KernelWeights, out: torch.Tensor, deterministic: bool
) -> None:
    total = torch.zeros_like(out, dtype=torch.float32)
    term = torch.empty_like(total)
    for piece in weights.pieces:
        alone = replace(weights, pieces=(piece,), bias=None, has_gaps=True)
        _write_pieces(x, alone, term, deterministic)
        total += term
    out[:] = total if weights.bias is None else total + weights.bias


def _pieces(
    weights: LinearWeights, adds: bool, device: torch.device
) -> Iterator[PackedParts | PlainPart]:
    alike: dict[object, list[TrellisPart]] = defaultdict(list)
    for number, part in enumerate(weights.parts):
        if isinstance(part, PlainPart):
            yield part.compact().to(device)
        else:
            inputs = part.sources, part.first_input, len(part.matrix.suh)
            alike[number if adds else inputs].append(part)
    for parts in alike.values():
        for first in range(0, len(parts), MAX_PARTS):
            yield pack_parts(parts[first : first + MAX_PARTS], weights.bias, device)


def _check_call(x: torch.Tensor, linear: PackedLinear, dtype: torch.dtype) -> None:
    if x.shape[-1:] != (linear.inputs,) or not x.is_floating_point():
        raise LagunaError(
            f"x must be floats of shape [..., {linear.inputs}], not {x.dtype} {list(x.shape)}."
        )
    if x.device != linear.device:
        raise LagunaError(f"x is on {x.device}, but the linear is on {linear.device}.")
    if dtype not in (x.dtype, torch.float32):
        raise LagunaError(f"The result can be {x.dtype} or torch.float32, not {dtype}.")
