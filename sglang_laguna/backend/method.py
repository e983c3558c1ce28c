"""The quant method of a hybrid `FusedMoE` layer."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_cuda

from sglang_laguna.backend import compat
from sglang_laguna.backend.expert_location import slots_of
from sglang_laguna.backend.refusals import (
    WEIGHT_EXPORT_REFUSAL,
    WEIGHT_UPDATE_REFUSAL,
    check_layer,
    lora_refusal,
)
from sglang_laguna.backend.runner import BACKEND, HybridQuantInfo
from sglang_laguna.backend.source import ExpertSource
from sglang_laguna.backend.weights import PLACEHOLDER
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.ops.moe import build_kernels


class HybridMoeMethod(FusedMoEMethodBase):
    """Reads its own experts, after SGLang has loaded the rest of the model.

    So a rank reads only its share, and only one layer is ever held in two layouts.
    """

    quant_info: HybridQuantInfo
    kernel_path: str

    def __init__(self, source: ExpertSource, index: int) -> None:
        self.source = source
        self.index = index

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        check_layer(layer, self.source.checkpoint.spec)
        slots = slots_of(layer, self.source.checkpoint.spec.experts_in(self.index))
        self.placement = self.source.placements[self.index] = Placement(
            layer.moe_tp_rank, layer.moe_tp_size, layer.moe_ep_rank, layer.moe_ep_size, slots
        )
        nothing = torch.empty(0, dtype=torch.uint8)
        self.device = nothing.device
        # Other loaders would warn that these were not loaded.
        for stack in ("w13", "w2") if self.source.checkpoint.spec.family.counts_experts else ():
            parameter: Any = torch.nn.Parameter(nothing, False)
            parameter.weight_loader = _ignore_placeholder
            layer.register_parameter(f"{stack}_{PLACEHOLDER}", parameter)
        # The experts are not parameters, so an update or an export would leave them out.
        compat.refuse_updates_and_exports(layer, WEIGHT_UPDATE_REFUSAL, WEIGHT_EXPORT_REFUSAL)

    def create_moe_runner(self, layer: Any, moe_runner_config: MoeRunnerConfig) -> None:
        # SGLang's Gemma asks for the exact GELU, though the model was trained with the other.
        if self.source.checkpoint.spec.activation(self.index).function == "gelu_tanh":
            moe_runner_config.activation = "gelu_tanh"
        self.runner = MoeRunner(BACKEND, moe_runner_config)

    def process_weights_after_loading(self, layer: Any) -> None:
        family = self.source.checkpoint.spec.family
        self.quant_info = HybridQuantInfo(
            *self.source.load(self.index, self.device),
            deterministic=get_exec().deterministic.enable_deterministic_inference,
            ep_size=self.placement.ep_size,
            model_applies_scale=family.scales_off_cuda and not is_cuda(),
        )
        self.kernel_path = build_kernels(self.quant_info.layer, layer.params_dtype)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        return self.runner.run(dispatch_output, self.quant_info)

    def get_moe_quant_info(self, layer: Any, runner_backend: Any) -> NoReturn:
        """Only SGLang's LoRA wrapper asks, when an adapter's own config names the experts."""
        raise lora_refusal()


def _ignore_placeholder(*args: Any, **kwargs: Any) -> None:
    pass
