"""NVFP4 experts on Humming, in both GEMM forms that SGLang's runner can drive."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import humming
import torch
from humming.config import GemmType
from humming.layer import HummingInputSchema, HummingMethod
from humming.schema import BaseWeightSchema
from humming.tune import get_heuristics_config
from sglang.kernels.ops.activation.activation import silu_and_mul
from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum
from sglang.srt.layers.moe.fused_moe_triton import moe_align_block_size

from benchmarks.layer.cases import Case
from benchmarks.layer.runners.base import Call, Variant
from benchmarks.layer.runners.grouped import grouped_moe
from benchmarks.layer.runners.stacks import modelopt_stacks
from sglang_laguna.bench.workload import Batch
from sglang_laguna.formats.experts import LayerWeights

# The grouped form first copies every route's input row, which only large batches repay.
_GROUPED_FROM_TOKENS = 512


class HummingExperts:
    """The hot experts of `weights`. Ids count them in their stored order; -1 is skipped."""

    def __init__(self, weights: LayerWeights, cases: Sequence[Case]) -> None:
        self._experts, self._cases = len(weights.groups[0].ids), cases
        self._skips = self._experts < weights.num_experts
        self._layer: Any = torch.nn.Module()
        self._layer.locks = weights.groups[0].up.codes.new_zeros(1024, dtype=torch.int32)
        self._tunings: dict[tuple[str, GemmType], str] = {}
        for stack, tensors in modelopt_stacks(weights).items():
            self._load(stack, tensors)

    def calls(self, case: Case) -> dict[str, Call]:
        name, routes = f"humming {humming.__version__}", self._routes(case)
        calls: dict[str, Call] = {f"{name} indexed": partial(self._indexed, routes)}
        if case.tokens >= _GROUPED_FROM_TOKENS:
            calls[f"{name} grouped"] = partial(self._grouped, routes)
        return calls

    def _load(self, stack: str, tensors: dict[str, torch.Tensor]) -> None:
        _, outputs, packed_inputs = tensors["weight"].shape
        source = BaseWeightSchema.from_config({"quant_method": "modelopt", "quant_algo": "nvfp4"})
        schema, converted = source.convert_humming(
            tensors=tensors,
            shape_n_stacks=[outputs],
            shape_k_stacks=[2 * packed_inputs],
            num_experts=self._experts,
            param_dtype=torch.bfloat16,
        )
        for name, tensor in converted.items():
            HummingMethod.may_set_param(self._layer, f"{stack}_{name}", tensor)
        HummingMethod.prepare_layer_meta(
            layer=self._layer,
            shape_n=outputs,
            shape_k=2 * packed_inputs,
            weight_schema=schema,
            input_schema=HummingInputSchema(),
            num_experts=self._experts,
            torch_dtype=torch.bfloat16,
            sublayer_name=stack,
        )
        HummingMethod.transform_humming_layer(self._layer, sublayer_name=stack)

    def _indexed(self, routes: int, batch: Batch) -> torch.Tensor:
        form, (rows, top_k) = GemmType.INDEXED, batch.ids.shape
        blocks = {s: self._config(s, form, routes)["block_shape"][0] for s in ("w13", "w2")}
        plans = {
            block: moe_align_block_size(batch.ids, block, self._experts, self._skips)
            for block in set(blocks.values())
        }

        def gemm(stack: str, inputs: torch.Tensor, fan_out: int) -> torch.Tensor:
            names = ("sorted_ids", "expert_ids", "num_tokens_padded")
            plan = dict(zip(names, plans[blocks[stack]], strict=True))
            return self._gemm(stack, inputs, form, routes, top_k=fan_out, **plan)

        products = gemm("w2", silu_and_mul(gemm("w13", batch.x, top_k)), 1)
        out: torch.Tensor = moe_fused_mul_sum(
            products.view(rows, top_k, -1), batch.weights, topk_ids=batch.ids
        )
        return out

    def _grouped(self, routes: int, batch: Batch) -> torch.Tensor:
        def gemm(stack: str, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            form = GemmType.GROUPED_CONTIGUOUS
            return self._gemm(stack, rows, form, routes, expert_layout=offsets)

        return grouped_moe(batch, gemm, self._experts, self._skips)

    def _gemm(
        self, stack: str, inputs: torch.Tensor, form: GemmType, routes: int, **routing: Any
    ) -> torch.Tensor:
        outputs = self._layer.humming_metas[stack].shape_n
        out = inputs.new_empty(len(inputs) * routing.get("top_k", 1), outputs)
        HummingMethod.forward_layer(
            layer=self._layer,
            inputs=inputs,
            outputs=out,
            valid_shape_m=routes,
            compute_config=json.dumps({"use_f16_accum": False, "gemm_type": form.value}),
            tuning_config=self._tuning(stack, form),
            sublayer_name=stack,
            **routing,
        )
        return out

    def _tuning(self, stack: str, form: GemmType) -> str:
        """Humming's own choice at each count in use: its full table takes far longer to compile."""
        if (stack, form) not in self._tunings:
            fewest = 1 if form == GemmType.INDEXED else _GROUPED_FROM_TOKENS
            ends = sorted({self._routes(case) for case in self._cases if case.tokens >= fewest})
            spans = zip([0, *ends], ends, strict=False)
            table = [[low, high, self._config(stack, form, high)] for low, high in spans]
            self._tunings[stack, form] = json.dumps(table)
        return self._tunings[stack, form]

    def _config(self, stack: str, form: GemmType, routes: int) -> Any:
        meta = self._layer.humming_metas[stack]
        return get_heuristics_config(meta, shape_m=routes, gemm_type=form)

    def _routes(self, case: Case) -> int:
        """The routes expected on these experts, from which Humming chooses its tiles."""
        return max(1, round(case.routes * case.hot_share)) if self._skips else case.routes


class Humming:
    def __init__(self, copies: Iterable[LayerWeights], cases: Sequence[Case]) -> None:
        self._copies = [HummingExperts(weights, cases) for weights in copies]

    def variants(self, case: Case) -> dict[str, Variant]:
        calls = [experts.calls(case) for experts in self._copies]
        return {name: Variant([copy[name] for copy in calls]) for name in calls[0]}
