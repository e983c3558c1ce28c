"""A worker's workspace and first launches, which come before SGLang sizes its KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.runtime_context import (
    get_disagg,
    get_exec,
    get_parallel,
    get_schedule,
    max_prefill_buffer_tokens,
    max_speculative_num_draft_tokens,
)

from sglang_laguna.backend import MOST_PLANNED_ROWS
from sglang_laguna.backend.linear import packed_weights
from sglang_laguna.ops.workspace import Workspace

_USUAL_REQUESTS = 256
_MOST_OUTPUTS = 1 << 27  # of one linear, while warming up


def planned_rows() -> int:
    """The largest batch that this worker's role expects. A larger one is still computed."""
    schedule, disaggregation = get_schedule(), get_disagg()
    # With data-parallel attention the experts see every attention rank's batch.
    ranks = get_parallel().attn_dp_size
    graph_requests = get_exec().graph.cuda_graph_config.decode.max_bs or _USUAL_REQUESTS
    requests = schedule.max_running_requests or graph_requests * ranks
    decode = requests * (max_speculative_num_draft_tokens() or 1)
    prefill = max_prefill_buffer_tokens() * ranks or schedule.max_prefill_tokens
    by_role = {} if disaggregation.enable_pd_role_switch else {"prefill": prefill, "decode": decode}
    rows: int = by_role.get(disaggregation.disaggregation_mode, max(prefill, decode))
    return min(rows, MOST_PLANNED_ROWS)


def warm_up(layers: Sequence[Any], rows: int, top_k: int) -> Workspace:
    """Give the hybrid `FusedMoE` `layers` one workspace, and launch every kernel they may use."""
    infos = [layer.quant_method.quant_info for layer in layers]
    workspace = Workspace([info.layer for info in infos], rows, top_k)
    for info in infos:
        info.workspace = workspace
    if infos[0].layer.device.type == "cuda":
        # The driver loads a kernel's code, into GPU memory, at its first launch.
        for count in _batch_sizes(rows):
            for layer in layers:
                layer.run_moe_core(_batch(layer, count, top_k))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return workspace


def warm_up_linears(model: torch.nn.Module, rows: int) -> None:
    """Launch the kernels of each kind of packed linear, for the same reason."""
    kinds = {
        (it.linear.outputs, it.linear.inputs, it.linear.encodings): it
        for it in packed_weights(model)
        if it.linear.device.type == "cuda"
    }
    for (outputs, inputs, _), packed in kinds.items():
        # A head never gets a whole prefill's rows.
        for count in _batch_sizes(min(rows, _MOST_OUTPUTS // outputs)):
            packed.times(
                torch.zeros(count, inputs, dtype=packed.dtype, device=packed.linear.device)
            )
    if kinds:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _batch_sizes(rows: int) -> tuple[int, ...]:
    return (*(1 << power for power in range((rows - 1).bit_length())), rows)


def _batch(layer: Any, rows: int, top_k: int) -> StandardDispatchOutput:
    device = layer.quant_method.quant_info.layer.device
    x = torch.zeros(rows, layer.hidden_size, dtype=layer.params_dtype, device=device)
    routes = torch.arange(rows * top_k, dtype=torch.int32, device=device).view(rows, -1)
    weights = torch.ones_like(routes, dtype=torch.float32)
    topk = StandardTopKOutput(weights, routes % layer.num_local_experts, None)
    return StandardDispatchOutput(x, None, topk)
