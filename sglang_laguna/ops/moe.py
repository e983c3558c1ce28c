"""The fused function that runs both tiers, and its public wrapper."""

from __future__ import annotations

from dataclasses import replace

import torch

from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.checks import DTYPES, check_dtype, check_inputs
from sglang_laguna.ops.cuda import kernels_for, loaded_kernels, schedule_for
from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.options import PLAIN, MoeOptions, Padding
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.schedule import Problem, most_pass_rows
from sglang_laguna.ops.workspace import Workspace

_VECTOR_BYTES = 16


def fused_moe(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    layer: HybridLayer,
    workspace: Workspace | None = None,
    options: MoeOptions = PLAIN,
    padding: Padding | None = None,
) -> torch.Tensor:
    """Run both tiers into one new fp32 buffer."""
    check_inputs(x, topk_weights, topk_ids, layer.hidden, layer.device)
    rows, top_k = topk_ids.shape
    shape = (rows, top_k, layer.hidden) if options.no_combine else (rows, layer.hidden)
    hot, tail = layer.hot, layer.tail
    if rows * top_k == 0 or not (hot or tail):
        return x.new_zeros(shape, dtype=torch.float32)
    if isinstance(hot, tuple) and isinstance(tail, tuple):
        weights = LayerWeights(layer.num_experts, layer.hidden, layer.width, hot, tail)
        planned_rows = padding.expected_rows if padding else rows
        options = replace(options, int8=uses_int8(layer, planned_rows, top_k, options))
        if padding:
            is_live = torch.arange(rows)[:, None] < padding.live_rows
            x, topk_weights = x.where(is_live, 0), topk_weights.where(is_live, 0)
            topk_ids = topk_ids.where(is_live, -1)
        return reference_moe(x, topk_weights, topk_ids, weights, options)

    check_dtype(x.dtype)
    kernels = kernels_for(layer, options.int8)
    if extra := layer.stored_hidden - layer.hidden:
        x = torch.nn.functional.pad(x, (0, extra))
    out = x.new_empty((*shape[:-1], layer.stored_hidden), dtype=torch.float32)
    inputs = (_aligned(x), topk_weights.detach().float().contiguous(), topk_ids.contiguous())
    pass_rows = workspace.pass_rows if workspace else most_pass_rows(top_k)
    with torch.cuda.device_of(x):
        for first in range(0, rows, pass_rows):
            x_part, weights_part, ids_part, out_part = (
                tensor[first : first + pass_rows] for tensor in (*inputs, out)
            )
            rest = padding.after(first) if padding else None
            planned_rows = min(len(ids_part), rest.expected_rows if rest else rows)
            schedule = kernels.schedule(layer, planned_rows, top_k, options, bool(padding))
            if workspace:
                scratch = workspace.scratch
            else:
                size = kernels.workspace_bytes(layer, schedule, len(ids_part), top_k)
                scratch = x.new_empty(size, dtype=torch.uint8)
            kernels.run(
                x_part, weights_part, ids_part, out_part, layer, options, schedule, scratch, rest
            )
    return out[..., : layer.hidden] if extra else out


def hybrid_moe(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    layer: HybridLayer,
    workspace: Workspace | None = None,
) -> torch.Tensor:
    """This rank's weighted sum of the routed experts, `[rows, hidden]` in `x`'s dtype."""
    total = fused_moe(x, topk_weights, topk_ids, layer, workspace, layer.options)
    return cast_output(total, x.dtype)


def build_kernels(layer: HybridLayer, dtype: torch.dtype) -> str:
    """Compile what `layer` needs for inputs of `dtype`, and name the path that it will run on."""
    if layer.device.type == "cpu":
        return "reference"
    check_dtype(dtype)
    return "hopper" if kernels_for(layer).uses_hopper else "portable"


def can_use_int8(layer: HybridLayer) -> bool:
    """Whether int8 activations would speed up this layer's large batches."""
    return Problem.of(layer, 1, 1).allows_int8


def uses_int8(layer: HybridLayer, rows: int, top_k: int, options: MoeOptions = PLAIN) -> bool:
    """Whether a pass of this size runs in int8, under these options and today's settings."""
    hopper = layer.is_packed and kernels_for(layer).uses_hopper
    return schedule_for(layer, rows, top_k, options, hopper).int8


def cast_output(out: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round a result of `fused_moe` to `dtype`."""
    kernels = loaded_kernels(out.device)
    if kernels is None or dtype not in DTYPES or out.numel() == 0 or not out.is_contiguous():
        return out.to(dtype).contiguous()
    rounded = torch.empty_like(out, dtype=dtype)
    with torch.cuda.device_of(out):
        kernels.cast(out, rounded)
    return rounded


def _aligned(x: torch.Tensor) -> torch.Tensor:
    x = x.detach().contiguous()
    return x.clone() if x.data_ptr() % _VECTOR_BYTES else x
