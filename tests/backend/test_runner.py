"""Runner options, through SGLang's `MoeRunner` and its permute hooks."""

from dataclasses import replace

import pytest
import torch

from sglang_laguna.demo.run import MODEL
from tests.backend.in_process import start_worker

pytestmark = pytest.mark.in_sglang

OPTIONS = [
    {},
    {"swiglu_limit": 10.0},
    {"routed_scaling_factor": 2.5},
    {"apply_router_weight_on_input": True},
    {"no_combine": True, "routed_scaling_factor": 2.5},
    {"no_combine": True, "no_combine_keep_router_weight": True},
    {"no_combine": True, "apply_router_weight_on_input": True},
]


def dense_experts(device):
    """Gate, up and down of layer 1, stacked by expert id."""
    weights = MODEL.layer_weights(1)
    experts = {
        expert: tier.dequantize(slot)
        for tier in weights.groups
        for slot, expert in enumerate(tier.ids)
    }
    by_id = [experts[expert] for expert in range(MODEL.num_experts)]
    return [torch.stack(matrices).to(device) for matrices in zip(*by_id, strict=True)]


def make_batch(rows, device):
    """Inputs large enough to reach the clamp. Even rows end in LongCat's zero experts."""
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    torch.manual_seed(0)
    x = 8 * torch.randn(rows, MODEL.hidden)
    weights, ids = torch.rand(rows, MODEL.num_experts).topk(MODEL.top_k)
    weights *= torch.rand(rows, MODEL.top_k)
    weights[::2, 1:], ids[::2, 1:] = 0, 0
    routes = StandardTopKOutput(weights.to(device), ids.int().to(device), None)
    return StandardDispatchOutput(x.bfloat16().to(device), None, routes)


def run_hybrid(layer, config, batch):
    from sglang.srt.layers.moe.moe_runner import MoeRunner

    runner = MoeRunner(layer.runner_backend, config)
    return runner.run(batch, layer.quant_method.quant_info).hidden_states


def run_triton(config, batch):
    from sglang.srt.layers.moe.moe_runner import MoeRunner
    from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
    from sglang.srt.layers.moe.utils import MoeRunnerBackend

    gate, up, down = (matrices.bfloat16() for matrices in dense_experts("cuda"))
    info = TritonMoeQuantInfo(w13_weight=torch.cat([gate, up], 1), w2_weight=down.contiguous())
    return MoeRunner(MoeRunnerBackend.TRITON, config).run(batch, info).hidden_states


def run_formula(config, batch):
    """What the Triton runner computes, for hosts that cannot run it."""
    weights, ids = batch.topk_output.topk_weights[..., None], batch.topk_output.topk_ids
    gate, up, down = (matrices[ids] for matrices in dense_experts("cpu"))
    gated, lifted = (
        torch.einsum("rkoi,ri->rko", m, batch.hidden_states.float()) for m in (gate, up)
    )
    if config.apply_router_weight_on_input:
        gated, lifted = gated * weights, lifted * weights
    if limit := config.swiglu_limit:
        gated, lifted = gated.clamp(max=limit), lifted.clamp(-limit, limit)
    terms = torch.einsum("rkoi,rki->rko", down, torch.nn.functional.silu(gated) * lifted)
    weighted = not config.no_combine or config.no_combine_keep_router_weight
    if weighted and not config.apply_router_weight_on_input:
        terms = terms * weights
    return terms if config.no_combine else terms.sum(1) * (config.routed_scaling_factor or 1)


def test_options_match_the_triton_runner(folder, device):
    layer = start_worker(folder, device=device).model.model.layers[1].mlp.experts
    run_peer = run_triton if device == "cuda" else run_formula
    errors = {}
    for options in OPTIONS:
        config = replace(layer.moe_runner_config, inplace=False, **options)
        batch = make_batch(33, device)
        ours, theirs = run_hybrid(layer, config, batch), run_peer(config, batch).float()
        assert (ours.shape, ours.dtype) == (theirs.shape, torch.bfloat16)
        errors[str(options)] = float((ours - theirs).norm() / theirs.norm())
        assert run_hybrid(layer, config, make_batch(0, device)).shape == (0, *ours.shape[1:])
    print(errors)
    # Triton rounds the weights and each stage to bf16.
    assert all(error < (1e-2 if device == "cuda" else 5e-3) for error in errors.values()), errors
