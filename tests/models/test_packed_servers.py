"""Whole servers whose linears are packed, in the modes that cut them or add to them."""

import re
from unittest import mock

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import save_tensors, write_json
from sglang_laguna.testing.check import PROMPTS, Reference, ask
from sglang_laguna.testing.network import free_port
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.backend.in_process import bind_cpu_ranks, run_two_ranks
from tests.backend.models import edited_tensors
from tests.backend.test_fit import run
from tests.backend.test_pack_start import BLOCK_FP8, change_config
from tests.backend.test_parallel import serve_two_ranks, summaries
from tests.models import recipes, twins, writers
from tests.models.stand_ins import worker
from tests.models.test_packed_ranks import DP_ATTENTION
from tests.models.test_servers import ARGUMENTS

RANK = 16


def write_with_biases(root):
    """At TP2 a rank's dense MLP ends inside a run of 128, and the experts' runs are 2 and 1."""
    pack, twin, _ = writers.write_family("glm4_moe", "stock", root, attention_bias=True)
    for folder in (pack, twin):
        rng = torch.Generator().manual_seed(0)
        with edited_tensors(folder) as tensors:
            for name in sorted(name for name in tensors if name.endswith("_proj.bias")):
                tensors[name].normal_(std=0.5, generator=rng)
    return pack, Reference(twins.load(twin))


def write_adapter(folder, model):
    """Returns what it adds to each weight of attention."""
    rng, tensors, changes = torch.Generator().manual_seed(0), {}, {}
    for name, layer in model.named_modules():
        if re.search(r"self_attn\.[qkvo]_proj$", name):
            shapes = (RANK, layer.in_features), (layer.out_features, RANK)
            a, b = ((0.08 * torch.randn(shape, generator=rng)).bfloat16() for shape in shapes)
            tensors |= {f"base_model.model.{name}.lora_A.weight": a}
            tensors |= {f"base_model.model.{name}.lora_B.weight": b}
            changes[layer] = b.float() @ a.float()
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    targets = [f"{part}_proj" for part in "qkvo"]
    write_json(folder / "adapter_config.json", config | {"target_modules": targets})
    save_tensors(folder / "adapter_model.safetensors", tensors)
    return changes


def assert_packed(servers, ranks):
    found = [(it["linears"], it["decoded_matrices"]) for it in summaries(*servers)]
    assert found == [("packed", "0")] * ranks


@pytest.mark.server
@pytest.mark.thorough
def test_biases_and_an_adapter_on_uneven_ranks(device, serve, probe, tmp_path):
    pack, reference = write_with_biases(tmp_path)
    changes = write_adapter(tmp_path / "adapter", reference.model)
    lora = ("--lora-paths", f"one={tmp_path / 'adapter'}", "--max-loras-per-batch", 2)
    lora += ("--lora-target-modules", "qkv_proj", "o_proj")
    lora += ("--lora-backend", "torch_native") * (device == "cpu")
    env = {"LAGUNA_PROBE_UNPINNED": "1"}
    servers = serve_two_ranks(serve, pack, device, *ARGUMENTS, *lora, path=[probe], env=env)
    assert_packed(servers, 2)

    plain, adapted = ask(servers[0]), ask(servers[0], lora_path=["one"] * len(PROMPTS))
    errors = [reference.median_error(plain)]
    for layer, change in changes.items():
        layer.weight.data += change
    errors.append(reference.median_error(adapted))
    controls = [reference.median_error(plain)]
    for layer in changes:
        if layer.bias is not None:
            layer.bias.data.zero_()
    controls.append(reference.median_error(adapted))
    print(f"SERVED TP2 without and with LoRA on {device}: {errors}, controls {controls}")
    assert max(errors) < LOGPROB_LIMIT < min(controls) / 3


@pytest.mark.server
@pytest.mark.thorough
def test_data_parallel_attention(device, serve, probe, tmp_path):
    pack, reference = write_with_biases(tmp_path)
    env = {"LAGUNA_PROBE_PADDED_BATCHES": "1"}
    arguments = (*ARGUMENTS, *DP_ATTENTION.split())
    servers = serve_two_ranks(serve, pack, device, *arguments, path=[probe], env=env)
    assert_packed(servers, 2)
    # Both ranks at work, then each alone beside an idle one.
    routes = {}, {"routed_dp_rank": 0}, {"routed_dp_rank": 1}
    errors = [reference.median_error(ask(servers[0], **route)) for route in routes]
    print(f"SERVED DP attention on {device}: {errors}")
    assert max(errors) < LOGPROB_LIMIT


def through_fp8(layer, inputs):
    """As SGLang's block FP8 rounds a layer's input: with a scale for each 128 channels."""
    groups = inputs[0].bfloat16().float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


@pytest.mark.gpu
@pytest.mark.server
def test_fp8_linears_beside_packed_ones(serve, tmp_path):
    """One feeds a packed module, and a packed module feeds the other."""
    pack, reference = write_with_biases(tmp_path)
    shared = "model.layers.1.mlp.shared_experts"
    modules = ["model.layers.1.self_attn.o_proj", f"{shared}.gate_proj", f"{shared}.up_proj"]
    layers = list(map(reference.model.get_submodule, modules))
    with edited_tensors(pack) as tensors:
        for module, layer in zip(modules, layers, strict=True):
            for name in [name for name in tensors if name.startswith(f"{module}.")]:
                del tensors[name]
            codes = (1024 * layer.weight.data).to(torch.float8_e4m3fn)
            scales = torch.full([size // 128 for size in codes.shape], 1 / 1024)
            tensors |= {f"{module}.weight": codes, f"{module}.weight_scale_inv": scales}
            layer.weight.data = codes.float() / 1024
            layer.register_forward_pre_hook(through_fp8)
    description = {"quant_method": "exl3", "non_routed_quantization": BLOCK_FP8}
    change_config(pack, quantization_config=description)
    server = serve(pack, "cuda", *ARGUMENTS, "--fp8-gemm-backend", "triton")
    server.wait_for()
    assert_packed([server], 1)
    answers = ask(server)
    error = reference.median_error(answers)
    for layer in layers:
        layer.weight.data *= 2
    control = reference.median_error(answers)
    print(f"SERVED FP8 beside packed: {error:.4f}, control {control:.4f}")
    assert error < LOGPROB_LIMIT < control / 3


PAD_WIDTH = "sglang.srt.configs.update_config.update_intermediate_size"


@pytest.fixture
def odd_width(request, tmp_path):
    family, key = request.param
    return writers.write_family(family, "stock", tmp_path, **{key: recipes.WIDTH + 1})[0]


@pytest.mark.in_sglang
@pytest.mark.parametrize(
    ("odd_width", "layer"),
    [
        (("glm4_moe", "intermediate_size"), "0.mlp"),
        pytest.param(
            ("qwen3_next", "shared_expert_intermediate_size"),
            "0.mlp.shared_expert",
            marks=pytest.mark.thorough,
        ),
    ],
    indirect=["odd_width"],
)
def test_a_width_that_the_ranks_do_not_divide_is_refused_by_name(odd_width, layer):
    def start(rank):
        message = rf"{layer}.gate_up_proj, with outputs \[385, 385\], cannot be divided over 2"
        with (
            mock.patch(PAD_WIDTH, lambda config, *_: config),  # on a CPU alone, SGLang widens it
            mock.patch("sglang_laguna.backend.worker.sglang_share", side_effect=KeyboardInterrupt),
            pytest.raises(LagunaError, match=message),
            worker(odd_width, "cpu", "--tp-size 2", rank, port),
        ):
            pass

    assert "cannot be divided over 2" in str(run(odd_width, "--gpu-gib 24 --tp-size 2").exception)
    bind_cpu_ranks()
    port = free_port()
    run_two_ranks(start)
