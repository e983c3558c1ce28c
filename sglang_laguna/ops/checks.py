"""What must hold before a kernel sees a tensor. The kernels check nothing themselves."""

from __future__ import annotations

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import BIT_WIDTHS, TILE, Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.nvfp4 import GROUP, Nvfp4Matrix
from sglang_laguna.ops.packing import BLOCK

# Shared memory holds a record for each expert, and one route's intermediate channels.
MAX_EXPERTS = 4096
MAX_WIDTH = 24576


def check_weights(weights: LayerWeights) -> None:
    hidden, width = weights.hidden, weights.width
    if min(hidden, width) <= 0 or hidden % BLOCK or width % BLOCK or width > MAX_WIDTH:
        raise LagunaError(
            f"The hidden size ({hidden}) and the expert width ({width}) must be multiples of "
            f"{BLOCK}, and the width at most {MAX_WIDTH}."
        )
    if not 0 < weights.num_experts <= MAX_EXPERTS:
        raise LagunaError(f"A layer has 1 to {MAX_EXPERTS} experts, not {weights.num_experts}.")
    ids = [expert for tier in (weights.hot, weights.tail) if tier for expert in tier.ids]
    if len(set(ids)) != len(ids) or not all(0 <= expert < weights.num_experts for expert in ids):
        raise LagunaError(f"Expert ids must be distinct and lie in 0..{weights.num_experts - 1}.")
    if weights.hot:
        _check_hot(weights.hot, hidden, width)
    if weights.tail:
        _check_tail(weights.tail, hidden, width)


def check_inputs(
    x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, hidden: int, device: torch.device
) -> None:
    if x.dim() != 2 or x.shape[1] != hidden:
        raise LagunaError(f"x must be [rows, {hidden}], not {list(x.shape)}.")
    if ids.dim() != 2 or len(ids) != len(x) or weights.shape != ids.shape:
        raise LagunaError(
            f"topk_ids and topk_weights must both be [{len(x)}, top_k], "
            f"not {list(ids.shape)} and {list(weights.shape)}."
        )
    if ids.dtype not in (torch.int32, torch.int64):
        raise LagunaError(f"topk_ids must be int32 or int64, not {ids.dtype}.")
    if not (x.is_floating_point() and weights.is_floating_point()):
        raise LagunaError(f"x and topk_weights must be floats, not {x.dtype} and {weights.dtype}.")
    for name, tensor in (("x", x), ("topk_weights", weights), ("topk_ids", ids)):
        if tensor.device != device:
            raise LagunaError(f"{name} is on {tensor.device}, but the layer is on {device}.")


def _check_hot(hot: Experts[Nvfp4Matrix], hidden: int, width: int) -> None:
    count = len(hot.ids)
    for name, inputs, outputs in _projections(hidden, width):
        matrix = getattr(hot, name)
        _expect(f"hot {name} codes", matrix.codes, torch.uint8, count, outputs, inputs // 2)
        scales = (count, outputs, inputs // GROUP)
        _expect(f"hot {name} scales", matrix.scales, torch.float8_e4m3fn, *scales)
        _expect(f"hot {name} multipliers", matrix.multiplier, torch.float32, count)
        # Packing has no code for NaN, and would turn one into a number.
        if (matrix.scales.view(torch.uint8) & 0x7F).eq(0x7F).any():
            raise LagunaError(f"The hot {name} scales hold a NaN.")


def _check_tail(tail: Experts[Exl3Matrix], hidden: int, width: int) -> None:
    trellis = tail.gate.trellis
    slices, bits = (trellis.shape[1], tail.gate.bits) if trellis.dim() == 5 else (0, 0)
    if bits not in BIT_WIDTHS or slices == 0 or width % (slices * BLOCK):
        raise LagunaError(
            f"A tail trellis of shape {list(trellis.shape)} is not 2, 3 or 4 bits "
            f"in slices that cut {width} channels into multiples of {BLOCK}."
        )
    stack = (len(tail.ids), slices)
    for name, inputs, outputs in _projections(hidden, width // slices):
        matrix = getattr(tail, name)
        tiles = (inputs // TILE, outputs // TILE, TILE * bits)
        _expect(f"tail {name} trellis", matrix.trellis, torch.int16, *stack, *tiles)
        _expect(f"tail {name} suh", matrix.suh, torch.float16, *stack, inputs)
        _expect(f"tail {name} svh", matrix.svh, torch.float16, *stack, outputs)


def _projections(hidden: int, width: int) -> list[tuple[str, int, int]]:
    return [("gate", hidden, width), ("up", hidden, width), ("down", width, hidden)]


def _expect(name: str, tensor: torch.Tensor, dtype: torch.dtype, *shape: int) -> None:
    if tensor.dtype != dtype or tensor.shape != shape:
        raise LagunaError(
            f"The {name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}."
        )
