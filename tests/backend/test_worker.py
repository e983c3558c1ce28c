"""A worker's start-up: hooks, loading, KV-cache scales and the workspace."""

import os
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT
from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.storage.files import save_tensors, write_json
from sglang_laguna.testing.writers import write_hybrid
from tests.backend.in_process import load_model, publish, resolve, start_worker
from tests.backend.models import edited_tensors

pytestmark = pytest.mark.in_sglang


def experts_of(runner, layer=1):
    return runner.model.model.layers[layer].mlp.experts


def test_a_lost_launch_hook_leaves_the_flag_unknown(folder):
    from sglang.srt.arg_groups import pipeline

    del pipeline.run_resolution_pipeline
    with pytest.raises(SystemExit):
        resolve(folder)


def test_a_lost_entry_hook_leaves_the_backend_unknown(folder):
    from sglang.srt import runtime_context

    server_args = resolve(folder)
    runtime_context.publish = runtime_context.publish.__wrapped__
    with pytest.raises(ValueError, match="neither built in nor registered"):
        publish(server_args)


def test_a_hook_whose_target_is_gone_stops_the_worker(folder):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    del DefaultModelLoader.load_weights_only
    with pytest.raises(LagunaError, match=r"load_weights_only did not apply in SGLang \d"):
        start_worker(folder)


@pytest.mark.parametrize("target", ["FusedMoE.__init__", "ModelRunner.initialize"])
def test_a_hook_that_is_no_longer_called_stops_the_worker(tmp_path, target):
    """With dummy weights the stock MoE would load without complaint."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
        CompressedTensorsConfig,
    )
    from sglang.srt.model_executor.model_runner import ModelRunner

    write_hybrid(MODEL, tmp_path, weights=False)
    server_args = resolve(tmp_path, "--load-format dummy")
    publish(server_args)
    owner, name = target.split(".")
    owner = {"FusedMoE": FusedMoE, "ModelRunner": ModelRunner}[owner]
    setattr(owner, name, getattr(owner, name).__wrapped__)
    for choice in ("get_moe_scheme", "_get_moe_scheme_from_dict"):  # NVFP4 needs a GPU
        setattr(CompressedTensorsConfig, choice, lambda *args, **kwargs: None)
    with pytest.raises(LagunaError, match=f"{target} did not apply"):
        load_model(server_args)


@pytest.mark.parametrize("missing", ["self_attn.k_proj", "input_layernorm"])
def test_a_missing_dense_tensor_stops_the_start(folder, missing):
    with edited_tensors(folder) as tensors:
        del tensors[f"model.layers.1.{missing}.weight"]
    with pytest.raises(LagunaError, match=f"^{folder}.* lacks a tensor of .*1.{missing}"):
        start_worker(folder)


def test_overriding_the_experts_sizes_is_refused(folder):
    with pytest.raises(LagunaError, match="remove --json-model-override-args"):
        start_worker(folder, '--json-model-override-args {"num_experts":8}')


def test_an_export_that_would_lack_the_experts_is_refused(folder, tmp_path):
    with pytest.raises(RuntimeError, match="does not support exporting weights"):
        start_worker(folder).weight_exporter.save_sharded_model(str(tmp_path))


def test_a_full_base_gives_the_tails_experts_and_allocates_no_others(tmp_path):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    model = replace(MODEL, tier="TR2")
    write_hybrid(model, tmp_path / "base", compact=False)
    (tmp_path / "base/tail").rename(tmp_path / "elsewhere")
    os.environ["LAGUNA_HYBRID_TIER"] = "tr2"
    os.environ["LAGUNA_HYBRID_TAIL_DIR"] = str(tmp_path / "elsewhere")
    experts = experts_of(start_worker(tmp_path / "base"))

    x = torch.randn(4, model.hidden).bfloat16()
    ids, weights = torch.arange(16).view(4, 4), torch.rand(4, 4)
    expected = reference_moe(x, weights, ids, model.layer_weights(1)).bfloat16()
    assert torch.equal(experts(x, StandardTopKOutput(weights, ids, None)), expected)
    assert sum(parameter.numel() for parameter in experts.parameters()) == 0


def test_lagunas_routed_scale_is_applied_once(folder):
    block = start_worker(folder).model.model.layers[1].mlp
    x = torch.randn(16, MODEL.hidden).bfloat16()
    with torch.no_grad():
        routes = block.topk(x, block.gate(x))
        routed = block(x).float() - block.shared_expert(x).float()
    unscaled = reference_moe(x, routes.topk_weights, routes.topk_ids, MODEL.layer_weights(1))
    assert MODEL.config()["moe_routed_scaling_factor"] == 2.5
    assert (routed - 2.5 * unscaled).norm() < 0.01 * routed.norm()


def test_dummy_weights_need_only_a_config_and_a_map(tmp_path):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    write_hybrid(MODEL, tmp_path, weights=False)
    assert not list(tmp_path.rglob("*.safetensors"))
    experts = experts_of(start_worker(tmp_path, "--load-format dummy"))
    routes = StandardTopKOutput(torch.ones(16, 1), torch.arange(16)[:, None], None)
    out = experts(torch.randn(16, MODEL.hidden).bfloat16(), routes)
    assert out.isfinite().all() and out.abs().sum(1).min() > 0


def test_lora_cannot_wrap_the_experts(folder):
    """SGLang tries this when an adapter's own config names them."""
    from sglang.srt.lora.layers import get_lora_layer

    experts = experts_of(start_worker(folder))
    with pytest.raises(LagunaError, match="LoRA on experts"):
        get_lora_layer(experts, mock.Mock())


def start_with_adapter(folder, module, inputs):
    """An adapter on one module of layer 1, whose A matrix is all ones."""
    adapter, prefix = folder.with_name("adapter"), f"base_model.model.model.layers.1.{module}"
    targets = [module.rpartition(".")[2]]
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    write_json(adapter / "adapter_config.json", config)
    tensors = {
        f"{prefix}.lora_A.weight": torch.ones(8, inputs).bfloat16(),
        f"{prefix}.lora_B.weight": torch.ones(MODEL.hidden, 8).bfloat16(),
    }
    save_tensors(adapter / "adapter_model.safetensors", tensors)
    server_args = resolve(folder, f"--lora-paths one={adapter} --lora-backend torch_native")
    server_args.check_server_args()
    publish(server_args)
    # Pinned memory needs a GPU.
    make = torch.tensor
    torch.tensor = lambda *args, **kwargs: make(*args, **kwargs | {"pin_memory": False})
    torch.Tensor.pin_memory = lambda tensor: tensor
    return load_model(server_args).lora_manager


def test_an_adapter_on_attention_gets_its_own_weights(folder):
    inputs = MODEL.heads[1] * MODEL.head_dim
    (adapter,) = start_with_adapter(folder, "self_attn.o_proj", inputs).loras.values()
    weights = [tensor for layer in adapter.layers for tensor in layer.weights.values()]
    assert sorted(tensor.float().sum() for tensor in weights) == [8 * MODEL.hidden, 8 * inputs]


def test_an_adapter_on_one_projection_of_the_experts_is_refused(folder):
    """SGLang would not wrap the experts for it, and so would ignore it."""
    with pytest.raises(LagunaError, match="LoRA on experts"):
        start_with_adapter(folder, "mlp.experts.0.down_proj", MODEL.width)


def test_a_kept_layer_may_be_stored_stacked(tmp_path):
    model = replace(MODEL, kept_layers=(2,), bf16_layers=(2,))
    write_hybrid(model, tmp_path)
    with edited_tensors(tmp_path) as tensors:

        def stack(projection):
            names = (model.spec.matrix_name(2, e, projection) for e in range(model.num_experts))
            return torch.stack([tensors.pop(f"{name}.weight") for name in names])

        stacks = torch.cat([stack("gate"), stack("up")], 1), stack("down")
        tensors.update(zip(model.spec.stacked_names(2), stacks, strict=True))
    experts = experts_of(start_worker(tmp_path), 2)
    assert torch.equal(experts.w13_weight, stacks[0]) and torch.equal(experts.w2_weight, stacks[1])


def test_layers_that_the_kernels_cannot_compute_are_refused(folder):
    from sglang_laguna.backend.refusals import check_layer

    layer = experts_of(start_worker(folder))
    config = layer.moe_runner_config
    for owner, field, value, feature in [
        (layer, "with_bias", True, "expert biases"),
        (config, "num_fused_shared_experts", 1, "--disable-shared-experts-fusion"),
        (config, "activation", "situ", "activation situ"),
        (config, "is_gated", False, "this form of the activation"),
        (config, "gemm1_alpha", 1.702, "this form of the activation"),
        (config, "gemm1_beta", 2.0, "this form of the activation"),
    ]:
        with mock.patch.object(owner, field, value), pytest.raises(LagunaError, match=feature):
            check_layer(layer, layer.quant_method.source.checkpoint.spec)


@pytest.mark.parametrize(
    ("cache", "modelopt", "expected"),
    [
        ("fp8_e4m3", False, (64.0, 1 / 512)),
        ("fp8_e4m3", True, (64.0, 1 / 512)),
        ("auto", False, (1, 1)),
    ],
)
def test_kv_scales_are_loaded_for_an_e4m3_cache_only(tmp_path, cache, modelopt, expected):
    model = replace(MODEL, kv_scales=(64.0, 1 / 512))
    write_hybrid(replace(model, flavour=MODELOPT) if modelopt else model, tmp_path)
    if modelopt:
        with edited_tensors(tmp_path) as tensors:
            for name in list(tensors):
                tensors[re.sub(r"\.([kv])_scale", r".\1_proj.\1_scale", name)] = tensors.pop(name)
    runner = start_worker(tmp_path, f"--kv-cache-dtype {cache}")
    for layer in runner.model.model.layers:
        attention = layer.self_attn.attn
        assert (attention.k_scale_float, attention.v_scale_float) == expected
        assert (float(attention.k_scale), float(attention.v_scale)) == expected


@pytest.mark.parametrize("name", ["k_scale", "v_scale_float"])
def test_a_kv_scale_that_sglang_has_renamed_stops_the_worker(tmp_path, name):
    from sglang.srt.model_executor.model_runner import ModelRunner

    def load_without_it(runner, load=ModelRunner.load_model):
        load(runner)
        delattr(runner.model.model.layers[1].self_attn.attn, name)

    write_hybrid(replace(MODEL, kv_scales=(2.0, 2.0)), tmp_path)
    ModelRunner.load_model = load_without_it
    with pytest.raises(LagunaError, match=f"RadixAttention.{name} did not apply"):
        start_worker(tmp_path, "--kv-cache-dtype fp8_e4m3")


def test_a_process_runner_that_sglang_no_longer_reads_stops_the_worker(folder):
    server_args = resolve(folder)
    with (
        mock.patch("sglang.srt.layers.moe.utils.get_moe_runner_backend", lambda: "elsewhere"),
        pytest.raises(LagunaError, match="get_moe_runner_backend did not apply"),
    ):
        publish(server_args)


def test_other_8_bit_caches_get_no_scales():
    from sglang_laguna.backend.kv_scales import has_scaled_cache

    for dtype, name in [(torch.float8_e5m2, "fp8_e5m2"), (torch.float8_e4m3fn, "mxfp8")]:
        assert not has_scaled_cache(dtype, name)


@pytest.mark.parametrize("scale", [None, torch.zeros(1), torch.ones(2)])
def test_an_unusable_kv_scale_is_refused(tmp_path, scale):
    write_hybrid(replace(MODEL, kv_scales=(2.0, 2.0)), tmp_path)
    with edited_tensors(tmp_path) as tensors:
        del tensors[name := "model.layers.2.self_attn.v_scale"]
        if scale is not None:
            tensors[name] = scale
    with pytest.raises(LagunaError, match=r"v_scale.*--kv-cache-dtype bf16"):
        start_worker(tmp_path, "--kv-cache-dtype fp8_e4m3")


@pytest.mark.parametrize(
    ("role", "chunk", "draft_tokens", "rows"),
    [
        ("null", 1024, None, 1024),
        ("null", 128, 4, 256),
        ("prefill", 128, 4, 128),
        ("prefill", -1, None, 8192),
        ("decode", 1024, None, 64),
        ("decode", 1024, 4, 256),
        ("decode --enable-pd-role-switch", 1024, None, 1024),
    ],
)
def test_each_role_plans_for_its_own_batches(folder, role, chunk, draft_tokens, rows):
    from sglang.srt.runtime_context import get_spec

    from sglang_laguna.backend.warmup import planned_rows

    limits = f"--chunked-prefill-size {chunk} --max-running-requests 64"
    publish(resolve(folder, f"--disaggregation-mode {role} {limits}"))
    with get_spec().override(speculative_num_draft_tokens=draft_tokens):
        assert planned_rows() == rows
