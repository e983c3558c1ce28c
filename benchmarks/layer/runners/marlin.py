"""NVFP4 experts on SGLang's Marlin MoE."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import SimpleNamespace

import torch
from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import fused_marlin_moe
from sglang.srt.layers.quantization.marlin_utils_fp4 import prepare_moe_nvfp4_layer_for_marlin

from benchmarks.layer.cases import Case
from benchmarks.layer.runners.base import Variant
from benchmarks.layer.runners.stacks import modelopt_stacks
from sglang_laguna.bench.workload import Batch
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.formats.nvfp4 import GROUP


class MarlinExperts:
    """The hot experts of `weights`. Ids count them in their stored order; -1 is skipped."""

    def __init__(self, weights: LayerWeights) -> None:
        self._layer = SimpleNamespace(
            moe_runner_config=SimpleNamespace(is_gated=True),
            intermediate_size_per_partition=weights.width,
            params_dtype=torch.bfloat16,
        )
        for stack, tensors in modelopt_stacks(weights).items():
            for name, tensor in tensors.items():
                setattr(self._layer, f"{stack}_{name}", tensor)
        prepare_moe_nvfp4_layer_for_marlin(self._layer, GROUP)

    def __call__(self, batch: Batch) -> torch.Tensor:
        layer = self._layer
        out: torch.Tensor = fused_marlin_moe(
            hidden_states=batch.x,
            w1=layer.w13_weight,
            w2=layer.w2_weight,
            w1_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            w1_global_scale=layer.w13_weight_scale_2,
            w2_global_scale=layer.w2_weight_scale_2,
            gating_output=batch.weights,  # only its row count is read
            topk_weights=batch.weights,
            topk_ids=batch.ids,
            workspace=layer.workspace,
            num_bits=4,
        )
        return out


class Marlin:
    def __init__(self, copies: Iterable[LayerWeights], cases: Sequence[Case]) -> None:
        self._copies = [MarlinExperts(weights) for weights in copies]

    def variants(self, case: Case) -> dict[str, Variant]:
        return {"marlin": Variant(self._copies)}
