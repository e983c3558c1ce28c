"""The hybrid layer in plain torch: the oracle of the tests, and the CPU path."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.linear import LinearWeights, as_slice
from sglang_laguna.ops.int8_reference import int8_linear, is_massive
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.slices import join_slices

_Linear = Callable[[torch.Tensor], torch.Tensor]


def reference_moe(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    weights: LayerWeights,
    options: MoeOptions = PLAIN,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Compute the layer in `dtype`, on the device that holds the inputs and the weights."""
    rows, top_k = topk_ids.shape
    terms = x.new_zeros((rows, top_k, weights.stored_hidden), dtype=dtype)
    x = torch.nn.functional.pad(x, (0, weights.stored_hidden - weights.hidden))

    def add(group: Experts[Any], live: torch.Tensor, in_int8: bool) -> None:
        for slot, expert in enumerate(group.ids):
            row, choice = torch.nonzero((topk_ids == expert) & live, as_tuple=True)
            if len(row) > 0:
                inputs, weight = x[row].to(dtype), topk_weights[row, choice].to(dtype)[:, None]
                slices = _int8_slices(group, slot) if in_int8 else [_exact(group, slot, dtype)]
                biases = [bias[slot].to(dtype) for bias in group.biases or ()]
                if options.weight_on_input:
                    terms[row, choice] += _expert(inputs * weight, slices, biases, options)
                else:
                    terms[row, choice] += _expert(inputs, slices, biases, options) * weight

    live = topk_weights != 0
    for group in weights.groups:
        if options.int8 and isinstance(group.up, Exl3Matrix):
            massive = is_massive(x)[:, None]
            add(join_slices(group), live & ~massive, in_int8=True)
            add(group, live & massive, in_int8=False)
        else:
            add(group, live, in_int8=False)
    terms = terms[..., : weights.hidden]
    return (terms if options.no_combine else terms.sum(1)) * options.routed_scale


def _exact(group: Experts[Any], slot: int, dtype: torch.dtype) -> list[_Linear]:
    linear = torch.nn.functional.linear
    return [partial(linear, weight=weight) for weight in group.dequantize(slot, dtype)]


def _int8_slices(group: Experts[Exl3Matrix], slot: int) -> list[list[_Linear]]:
    return [
        [partial(int8_linear, matrix=matrix[slot][index]) for matrix in group.matrices]
        for index in range(group.slices)
    ]


def _expert(
    x: torch.Tensor, slices: list[list[_Linear]], biases: list[torch.Tensor], options: MoeOptions
) -> torch.Tensor:
    out = biases[1] if biases else x.new_zeros(())
    for index, (*front, down) in enumerate(slices):
        projected = torch.stack([linear(x) for linear in front])
        if biases:
            projected += biases[0].chunk(len(slices), -1)[index][:, None]
        out = out + down(options.activation(*projected))
    return out


def reference_linear(
    x: torch.Tensor, weights: LinearWeights, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    out = x.new_zeros(*x.shape[:-1], weights.outputs, dtype=dtype)
    for part in weights.parts:
        for targets, piece in part.pieces(dtype):
            out.index_add_(-1, targets, x[..., as_slice(part.sources)].to(dtype) @ piece.T)
    return out if weights.bias is None else out + weights.bias.to(dtype)
