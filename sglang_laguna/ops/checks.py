"""What must hold before a kernel sees a tensor. The kernels check nothing themselves."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats import mxfp4, nvfp4
from sglang_laguna.formats.exl3 import TILE, Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.linear import LinearWeights, PlainPart
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.ops.packing import BLOCK

# Shared memory holds a record for each expert, and one row's channels.
MAX_EXPERTS = 4096
MAX_HIDDEN = MAX_WIDTH = 24576
# Each lane of a warp looks after one of an expert's slices.
MAX_SLICES = 32
DTYPES = (torch.bfloat16, torch.float16)


def resolve_device(name: torch.device | str) -> torch.device:
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise LagunaError(f"Device {device} is not available: use an NVIDIA GPU, or the CPU.")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise LagunaError(f"On a GPU the activations must be bfloat16 or float16, not {dtype}.")


def check_linear(weights: LinearWeights) -> None:
    for part in weights.parts:
        if isinstance(part, PlainPart):
            sizes = len(part.targets), len(part.sources)
            _expect("linear's 16-bit part", part.weight, part.weight.dtype, *sizes)
            fits = part.targets.start >= 0 and part.targets.stop <= weights.outputs
        else:
            inputs, outputs = len(part.matrix.suh), len(part.matrix.svh)
            if inputs % BLOCK or outputs % BLOCK:
                raise LagunaError(f"A trellis cannot map {inputs} channels to {outputs}.")
            _check_trellis("linear's", part.matrix, (), inputs, outputs)
            _expect("linear's targets", part.targets, torch.int32, outputs)
            fits = 0 <= part.first_input <= inputs - len(part.sources)
            fits &= 0 <= int(part.targets.max()) < weights.outputs
        if not (fits and 0 <= part.sources.start < part.sources.stop <= weights.inputs):
            raise LagunaError(
                f"A part lies outside its linear's {weights.inputs} inputs or "
                f"{weights.outputs} outputs."
            )
    if weights.bias is not None:
        _expect("linear's bias", weights.bias, weights.bias.dtype, weights.outputs)


def check_weights(weights: LayerWeights) -> None:
    hidden, width = weights.stored_hidden, weights.width
    if min(hidden, width) <= 0 or width % BLOCK or max(hidden, width) > MAX_WIDTH:
        raise LagunaError(
            f"The hidden size ({weights.hidden}) and the expert width ({width}) must be at most "
            f"{MAX_WIDTH}, and the width a multiple of {BLOCK}."
        )
    if not 0 < weights.num_experts <= MAX_EXPERTS:
        raise LagunaError(f"A layer has 1 to {MAX_EXPERTS} experts, not {weights.num_experts}.")
    hot = {expert for group in weights.hot for expert in group.ids}
    if both := hot.intersection(expert for group in weights.tail for expert in group.ids):
        raise LagunaError(f"Expert {min(both)} is both hot and in the tail.")
    if len({(group.gate is None, group.biases is None) for group in weights.groups}) > 1:
        raise LagunaError("All of a layer's experts have a gate, or none; and so with biases.")
    channels: Counter[int] = Counter()
    slices: Counter[int] = Counter()
    for group in weights.groups:
        ids = group.ids
        if len(set(ids)) != len(ids) or not all(0 <= at < weights.num_experts for at in ids):
            raise LagunaError(
                f"Expert ids must be distinct and lie in 0..{weights.num_experts - 1}."
            )
        _check_group(group, hidden)
        channels.update(dict.fromkeys(ids, group.width))
        slices.update(dict.fromkeys(ids, group.slices))
    for expert, count in channels.most_common(1):
        if count > width:
            raise LagunaError(f"Expert {expert} has {count} channels in a layer of width {width}.")
    for expert, count in slices.most_common(1):
        if count > MAX_SLICES:
            raise LagunaError(f"Expert {expert} has {count} slices; {MAX_SLICES} is the most.")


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


def _check_group(group: Experts[Any], hidden: int) -> None:
    if len({type(matrix) for matrix in group.matrices}) > 1:
        names = ", ".join(map(str, group.encodings))
        raise LagunaError(f"One expert's matrices cannot be {names}.")
    if isinstance(group.up, Exl3Matrix) and group.up.svh.dim() != 3:
        raise LagunaError("A tail stack must lead with [experts, slices].")
    if group.width == 0 or group.width % (group.slices * BLOCK):
        raise LagunaError(
            f"{group.slices} slices do not cut {group.width} channels into multiples of {BLOCK}."
        )
    count = len(group.ids)
    for name, inputs, outputs in _projections(hidden, group.width // group.slices):
        matrix = getattr(group, name)
        if isinstance(matrix, Exl3Matrix):
            _check_trellis(f"tail {name}", matrix, (count, group.slices), inputs, outputs)
        elif matrix is not None:
            _check_floats(f"hot {name}", matrix, count, inputs, outputs)
    if group.biases:
        front = len(group.matrices) - 1
        _expect(
            "biases of gate and up", group.biases.front, torch.float32, count, front, group.width
        )
        _expect("biases of down", group.biases.down, torch.float32, count, hidden)


def _check_floats(
    name: str, matrix: Nvfp4Matrix | Mxfp4Matrix, count: int, inputs: int, outputs: int
) -> None:
    _expect(f"{name} codes", matrix.codes, torch.uint8, count, outputs, inputs // 2)
    if isinstance(matrix, Nvfp4Matrix):
        dtype, group, nan_bits = torch.float8_e4m3fn, nvfp4.GROUP, 0x7F
        _expect(f"{name} multipliers", matrix.multiplier, torch.float32, count)
    else:
        dtype, group, nan_bits = torch.uint8, mxfp4.GROUP, mxfp4.NAN_SCALE
    _expect(f"{name} scales", matrix.scales, dtype, count, outputs, inputs // group)
    # Packing has no code for NaN, and would turn one into a number.
    if (matrix.scales.view(torch.uint8) & nan_bits).eq(nan_bits).any():
        raise LagunaError(f"The {name} scales hold a NaN.")


def _check_trellis(
    name: str, matrix: Exl3Matrix, stack: tuple[int, ...], inputs: int, outputs: int
) -> None:
    if not matrix.encoding.exists:
        raise LagunaError(f"The {name} trellis is {matrix.encoding}, which EXL3 does not have.")
    tiles = (inputs // TILE, outputs // TILE, matrix.trellis.shape[-1])
    _expect(f"{name} trellis", matrix.trellis, torch.int16, *stack, *tiles)
    _expect(f"{name} suh", matrix.suh, torch.float16, *stack, inputs)
    _expect(f"{name} svh", matrix.svh, torch.float16, *stack, outputs)


def _projections(hidden: int, width: int) -> list[tuple[str, int, int]]:
    return [("gate", hidden, width), ("up", hidden, width), ("down", width, hidden)]


def _expect(name: str, tensor: torch.Tensor, dtype: torch.dtype, *shape: int) -> None:
    if tensor.dtype != dtype or tensor.shape != shape:
        raise LagunaError(
            f"The {name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}."
        )
