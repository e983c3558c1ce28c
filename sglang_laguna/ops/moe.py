"""The fused function that runs both tiers, and its public wrapper."""

from __future__ import annotations

import torch

from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.checks import check_inputs
from sglang_laguna.ops.cuda import kernels_for, loaded_kernels
from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.schedule import most_pass_rows
from sglang_laguna.ops.workspace import Workspace

_VECTOR_BYTES = 16


def fused_moe(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    layer: HybridLayer,
    workspace: Workspace | None = None,
    options: MoeOptions = PLAIN,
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
        return reference_moe(x, topk_weights, topk_ids, weights, options)

    kernels = kernels_for(layer.device, x.dtype, layer.bits)
    out = x.new_empty(shape, dtype=torch.float32)
    inputs = (_aligned(x), topk_weights.detach().float().contiguous(), topk_ids.contiguous())
    pass_rows = workspace.pass_rows if workspace else most_pass_rows(top_k)
    with torch.cuda.device_of(x):
        for first in range(0, rows, pass_rows):
            x_part, weights_part, ids_part, out_part = (
                tensor[first : first + pass_rows] for tensor in (*inputs, out)
            )
            schedule = kernels.schedule(layer, ids_part, options)
            scratch = (
                workspace.scratch if workspace else x.new_empty(schedule.nbytes, dtype=torch.uint8)
            )
            kernels.run(x_part, weights_part, ids_part, out_part, layer, options, schedule, scratch)
    return out


def hybrid_moe(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    layer: HybridLayer,
    workspace: Workspace | None = None,
) -> torch.Tensor:
    """This rank's weighted sum of the routed experts, `[rows, hidden]` in `x`'s dtype."""
    return cast_output(fused_moe(x, topk_weights, topk_ids, layer, workspace), x.dtype)


def build_kernels(layer: HybridLayer, dtype: torch.dtype) -> str:
    """Compile what `layer` needs for inputs of `dtype`, and name the path that it will run on."""
    if layer.device.type == "cpu":
        return "reference"
    return "hopper" if kernels_for(layer.device, dtype, layer.bits).uses_hopper else "portable"


def cast_output(out: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round a result of `fused_moe` to `dtype`."""
    kernels = loaded_kernels(out.device, dtype)
    if kernels is None or out.numel() == 0:
        return out.to(dtype)
    rounded = torch.empty_like(out, dtype=dtype)
    with torch.cuda.device_of(out):
        kernels.cast(out, rounded)
    return rounded


def _aligned(x: torch.Tensor) -> torch.Tensor:
    x = x.detach().contiguous()
    return x.clone() if x.data_ptr() % _VECTOR_BYTES else x
