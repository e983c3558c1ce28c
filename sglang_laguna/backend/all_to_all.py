"""The hooks for DeepEP's two formats, which Mooncake and NIXL share.

Neither applies the routed scale: on this branch every family's class does, after the combine or in
its router's weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.base import register_post_permute, register_pre_permute
from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLCombineInput,
    DeepEPLLDispatchOutput,
    DeepEPNormalCombineInput,
    DeepEPNormalDispatchOutput,
)
from sglang.srt.layers.moe.utils import get_deepep_mode, get_moe_a2a_backend

from sglang_laguna.backend import NAME, compat
from sglang_laguna.backend.refusals import refusal
from sglang_laguna.backend.runner import (
    HybridQuantInfo,
    HybridRunnerInput,
    HybridRunnerOutput,
    expert_options,
)
from sglang_laguna.ops.masked import (
    dequantize_rows,
    gather_live_rows,
    most_live_rows,
    scatter_live_rows,
)
from sglang_laguna.ops.moe import cast_output
from sglang_laguna.ops.workspace import Workspace


def pre_permute_normal(
    received: DeepEPNormalDispatchOutput,
    quant_info: HybridQuantInfo,
    config: MoeRunnerConfig,
    running_state: dict[str, Any],
) -> HybridRunnerInput:
    """Each token that chose an expert of this rank, with id -1 for its other routes."""
    ids, weights = running_state["routes"] = received.topk_ids, received.topk_weights
    x = dequantize_rows(received.hidden_states, received.hidden_states_scale, config.params_dtype)
    # Tokens with no route to this rank stay away, so more than one route in `ranks` is local.
    ranks = quant_info.ep_size
    arriving = 1 - (1 - 1 / ranks) ** ids.shape[1]
    options = replace(expert_options(quant_info, config), ep_size=max(1, round(ranks * arriving)))
    return HybridRunnerInput(x, weights, ids, quant_info.layer, options)


def post_permute_normal(
    runner_output: HybridRunnerOutput,
    quant_info: HybridQuantInfo,
    config: MoeRunnerConfig,
    running_state: dict[str, Any],
) -> DeepEPNormalCombineInput:
    out = cast_output(runner_output.total, runner_output.dtype)
    return DeepEPNormalCombineInput(out, *running_state["routes"])


def pre_permute_low_latency(
    received: DeepEPLLDispatchOutput,
    quant_info: HybridQuantInfo,
    config: MoeRunnerConfig,
    running_state: dict[str, Any],
) -> HybridRunnerInput:
    """Each local expert's rows, of which the first `masked_m` are live.

    The ids and weights are of the tokens that this rank sent, and are for the combine.
    """
    values, sent = received.hidden_states, received.topk_ids
    running_state["routes"] = sent, received.topk_weights
    experts, capacity, _ = values.shape
    live = running_state["live"] = gather_live_rows(
        values,
        received.hidden_states_scale,
        received.masked_m,
        most_live_rows(experts, capacity, sent.shape[1]),
        # A rank gets about as many routes as it sends. `expected_m` is that, rounded up by expert.
        sent.numel() or experts * received.expected_m,
        config.params_dtype,
    )
    options = expert_options(quant_info, config)
    return HybridRunnerInput(
        live.x, live.weights, live.ids, quant_info.layer, options, live.padding
    )


def post_permute_low_latency(
    runner_output: HybridRunnerOutput,
    quant_info: HybridQuantInfo,
    config: MoeRunnerConfig,
    running_state: dict[str, Any],
) -> DeepEPLLCombineInput:
    out = scatter_live_rows(runner_output.total, running_state["live"], runner_output.dtype)
    return DeepEPLLCombineInput(out, *running_state["routes"])


def register_all_to_all() -> None:
    register_pre_permute("deepep_normal", NAME)(pre_permute_normal)
    register_post_permute(NAME, "deepep_normal")(post_permute_normal)
    register_pre_permute("deepep_ll", NAME)(pre_permute_low_latency)
    register_post_permute(NAME, "deepep_ll")(post_permute_low_latency)


def build_hybrid_layer(layer: Any, arguments: dict[str, Any]) -> None:
    """In place of `DeepEPMoE.__init__`, whose own part looks for weights that DeepGEMM can run."""
    if get_deepep_mode().enable_normal() and not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM:
        # Its dispatcher would raise at the first combine.
        raise refusal(
            "DeepEP's normal mode where SGLang has DeepGEMM off", "use --deepep-mode low_latency"
        )
    FusedMoE.__init__(layer, **arguments)
    config = layer.moe_runner_config
    if config.apply_router_weight_on_input or config.no_combine:
        raise refusal(
            "all-to-all dispatch for a model that weights or sums its experts' terms its own way",
            "use --moe-a2a-backend none",
        )
    compat.run_quant_method(layer)
    # The default, FP8, would round the activations to 8 bits for kernels that take 16.
    layer.dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16"})


def check_stock_layer(layer: Any, is_draft: bool) -> None:
    """SGLang builds a `DeepEPMoE` for any weights, and asserts at the first batch."""
    if compat.can_run_all_to_all(layer):
        return
    flag = "--speculative-moe-a2a-backend" if is_draft else "--moe-a2a-backend"
    whose = "the draft's experts" if is_draft else f"kept layer {layer.layer_id}"
    backend = get_moe_a2a_backend().value
    raise refusal(
        f"{backend} for {whose}, which SGLang's own method cannot take", f"use {flag} none"
    )


def warm_up_low_latency(layers: Sequence[Any], top_k: int) -> None:
    """Extend the workspace of the hybrid `layers` to that format, and launch its kernels."""
    first, infos = layers[0], [layer.quant_method.quant_info for layer in layers]
    if not get_deepep_mode().enable_low_latency():
        return
    tokens = compat.low_latency_tokens(first)
    experts, capacity = first.num_local_experts, tokens * first.moe_ep_size
    rows = most_live_rows(experts, capacity, top_k)
    plain, padded = infos[0].workspace, Workspace([it.layer for it in infos], rows, 1, padded=True)
    # The two formats never run at once.
    plain.scratch = padded.scratch = max(plain.scratch, padded.scratch, key=len)
    for info in infos:
        info.padded_workspace = padded
    device = infos[0].layer.device
    if device.type != "cuda":
        return
    values = torch.empty(
        experts, capacity, first.hidden_size, dtype=first.params_dtype, device=device
    )
    masked_m = torch.zeros(experts, dtype=torch.int32, device=device)
    for count in (*(1 << power for power in range((tokens - 1).bit_length())), tokens):
        ids = torch.zeros(count, top_k, dtype=torch.int64, device=device)
        for layer in layers:
            layer.run_moe_core(DeepEPLLDispatchOutput(values, None, ids, ids.float(), masked_m, 1))
    del values
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
