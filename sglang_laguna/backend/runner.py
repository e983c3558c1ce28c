"""The runner core, and the hooks that connect it to SGLang's standard dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig, register_moe_runner_core
from sglang.srt.layers.moe.moe_runner.base import (
    MoeQuantInfo,
    MoeRunnerCore,
    RunnerInput,
    RunnerOutput,
    register_post_permute,
    register_pre_permute,
)
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.utils import RegisteredMoeRunnerBackend

from sglang_laguna.backend import NAME
from sglang_laguna.formats.activation import Activation
from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.moe import cast_output, fused_moe
from sglang_laguna.ops.options import MoeOptions, Padding
from sglang_laguna.ops.workspace import Workspace

BACKEND = RegisteredMoeRunnerBackend(NAME)


@dataclass
class HybridQuantInfo(MoeQuantInfo):
    layer: HybridLayer  # holds the hot and the tail quant-info; either may be empty
    compute: Callable[..., torch.Tensor] = fused_moe  # or a wrapper that finds the experts first
    deterministic: bool = False
    ep_size: int = 1
    model_applies_scale: bool = False  # though it hands the routed scale to the runner too
    workspace: Workspace | None = None
    padded_workspace: Workspace | None = None  # for low-latency all-to-all dispatch


@dataclass
class HybridRunnerInput(RunnerInput):
    hidden_states: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    layer: HybridLayer  # `layer.hot` and `layer.tail` are the two quant-infos
    options: MoeOptions
    padding: Padding | None = None

    @property
    def runner_backend(self) -> RegisteredMoeRunnerBackend:
        return BACKEND


@dataclass
class HybridRunnerOutput(RunnerOutput):
    total: torch.Tensor  # the fp32 buffer that both tiers added into
    dtype: torch.dtype

    @property
    def runner_backend(self) -> RegisteredMoeRunnerBackend:
        return BACKEND


class HybridRunnerCore(MoeRunnerCore):
    def run(
        self,
        runner_input: HybridRunnerInput,
        quant_info: HybridQuantInfo,
        running_state: dict[str, Any],
        hooks: object = None,
    ) -> HybridRunnerOutput:
        x, padding = runner_input.hidden_states, runner_input.padding
        routes = runner_input.topk_weights, runner_input.topk_ids
        workspace = quant_info.workspace if padding is None else quant_info.padded_workspace
        layer, options = runner_input.layer, runner_input.options
        total = quant_info.compute(x, *routes, layer, workspace, options, padding)
        return HybridRunnerOutput(total, x.dtype)

    @property
    def runner_backend(self) -> RegisteredMoeRunnerBackend:
        return BACKEND


def expert_options(quant_info: HybridQuantInfo, config: MoeRunnerConfig) -> MoeOptions:
    """Those that do not depend on the dispatcher."""
    return MoeOptions(activation_of(config), deterministic=quant_info.deterministic)


def activation_of(config: MoeRunnerConfig) -> Activation:
    """As SGLang's Triton runner reads these fields."""
    limit = config.gemm1_clamp_limit
    if config.gemm1_alpha is not None:
        return Activation(limit=limit, sharpness=config.gemm1_alpha, offset=1.0)
    if limit is not None:
        return Activation(limit=limit, limits_result=True)
    return Activation(config.activation, config.swiglu_limit)


def pre_permute(
    dispatch_output: StandardDispatchOutput,
    quant_info: HybridQuantInfo,
    config: MoeRunnerConfig,
    running_state: dict[str, Any],
) -> HybridRunnerInput:
    """Routes stay in the router's order: the fused function sorts them on the device."""
    routes = dispatch_output.topk_output
    weights = routes.topk_weights
    scale = 1.0 if config.routed_scaling_factor is None else config.routed_scaling_factor
    if quant_info.model_applies_scale:
        scale = 1.0
    if config.no_combine:
        # As in SGLang's Triton runner, the caller that combines also applies the factors.
        scale = 1.0
        if not (config.apply_router_weight_on_input or config.no_combine_keep_router_weight):
            weights = torch.ones_like(weights)
    options = replace(
        expert_options(quant_info, config),
        routed_scale=scale,
        weight_on_input=config.apply_router_weight_on_input,
        no_combine=config.no_combine,
        ep_size=quant_info.ep_size,
    )
    x = dispatch_output.hidden_states
    return HybridRunnerInput(x, weights, routes.topk_ids, quant_info.layer, options)


def post_permute(
    runner_output: HybridRunnerOutput,
    quant_info: HybridQuantInfo,
    config: MoeRunnerConfig,
    running_state: dict[str, Any],
) -> StandardCombineInput:
    return StandardCombineInput(cast_output(runner_output.total, runner_output.dtype))


def register_runner() -> None:
    register_pre_permute("standard", NAME)(pre_permute)
    register_post_permute(NAME, "standard")(post_permute)
    register_moe_runner_core(NAME, HybridRunnerCore)
