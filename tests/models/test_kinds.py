"""What the families with other kinds of expert, or other stacks of them, need beyond the rest."""

import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import sglang_laguna
from sglang_laguna.checkpoint.dummy import DummyLayers
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.convert.sources.routed import RoutedExperts
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.formats.activation import SWIGLU, Activation
from sglang_laguna.models.spec import model_spec
from sglang_laguna.ops.layer import prepare_layer
from tests.backend.in_process import resolve
from tests.backend.models import edited_tensors
from tests.convert.cases import convert
from tests.convert.conftest import text
from tests.models import twins, writers
from tests.models.recipes import EXPERTS
from tests.models.stand_ins import worker
from tests.models.test_blocks import ROUTED
from tests.models.test_tools import publish

__all__ = ["text"]

CPU = torch.device("cpu")
BIAS = "model.layers.1.mlp.experts.3.up_proj.bias"


def test_gpt_oss_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    folder, expected = publish("gpt_oss", tmp_path), {}
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 124, codes.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": codes, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
    source = Source(folder)
    source.require_every_expert()
    expert = source.dense_experts(1, CPU)[5]
    front, down = (expected[name][5] for name in source.spec.stacked_names(1))
    for found, matrix in zip(expert, (front[:, ::2], front[:, 1::2], down), strict=True):
        assert torch.equal(found, matrix.T)


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h", "qwen3_vl_moe", "step3p7"])
def test_calibration_has_transformers_outputs_and_gradients(family, tmp_path):
    source = Source(publish(family, tmp_path))
    source.require_every_expert()
    ours = RoutedExperts(source.dense_experts(1, CPU))
    ours.activation = source.spec.activation(1)
    modules = twins.load(tmp_path / "twin").named_modules()
    (theirs,) = (it for name, it in modules if ".layers.1." in name and name.endswith(".experts"))
    x, (weights, ids) = torch.randn(16, source.spec.hidden), torch.rand(16, EXPERTS).topk(2)
    given = x.requires_grad_(), weights.requires_grad_()

    def results(experts):
        out = experts(x, ids, weights)
        return out, *torch.autograd.grad(out.sin().sum(), given)

    torch.testing.assert_close(results(ours), results(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("bias", "cause"),
    [
        (None, "missing"),
        (torch.ones(256), "each of 320 outputs"),
        (torch.ones(320, dtype=torch.int32), "one float"),
        (torch.full((384,), torch.nan), "NaN"),
    ],
)
def test_a_bad_bias_is_refused_by_name(bias, cause, tmp_path, refused):
    pack, _, _ = writers.write_family("gpt_oss", "stock", tmp_path)
    with edited_tensors(pack) as tensors:
        del tensors[BIAS]
        tensors |= {} if bias is None else {BIAS: bias}
    with refused(BIAS, cause):
        sglang_laguna.load_layer(pack, 1, "cpu")


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h"])
def test_dummy_layers_and_counted_bytes_are_those_of_the_stored_kind(family, tmp_path):
    pack, _, _ = writers.write_family(family, "stock", tmp_path)
    checkpoint, rank = open_checkpoint(pack), Placement(1, 2)
    dummy = DummyLayers(open_checkpoint(pack, weights=False)).layer(1, rank, CPU)
    stored = checkpoint.read_layer(1, rank)
    assert prepare_layer(dummy, CPU).nbytes == stored.nbytes == checkpoint.layer_bytes(1, rank)


@pytest.mark.parametrize(
    ("family", "kind"), [("gpt_oss", "hidden size of 320"), ("nemotron_h", "without a gate")]
)
def test_only_trellises_are_made_of_other_kinds(family, kind, text, tmp_path, refused):
    source = publish(family, tmp_path)
    with refused(kind, "--bpw"):
        convert(source, tmp_path / "out", text)
    with refused(kind, "--hot-layers"):
        convert(source, tmp_path / "out", text, bpw=4.0, hot_layers="1")


def test_step_has_a_limit_for_each_layer(refused):
    config = {"model_type": "step3p5", "num_hidden_layers": 4, "hidden_size": 4096}
    config |= {"moe_num_experts": 288, "moe_top_k": 8, "moe_intermediate_size": 1280}
    config |= {"moe_layers_enum": "2, 3", "swiglu_limits": [0.0, 0.0, 0.0, 7, 0.0]}
    spec = model_spec(config)
    assert (spec.num_experts, spec.top_k, spec.sparse_layers) == (288, 8, (2, 3))
    assert [*map(spec.activation, (2, 3))] == [SWIGLU, Activation(limit=7, limits_result=True)]
    with refused("swiglu_limits"):
        model_spec(config | {"swiglu_limits": [0, 0, 0, -1]})


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gemma4", "text_config": {"enable_moe_block": False, "num_experts": None}},
        {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*-"},
        {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_dense_sibling_is_refused_saying_so(config, refused):
    with refused(config["model_type"], "has no routed experts"):
        model_spec(config)


@pytest.fixture(params=["step3p5", "step3p7"])
def step(request, tmp_path):
    return writers.write_family(request.param, "stock", tmp_path)[0]


@pytest.mark.in_sglang
def test_attention_buffers_are_sized_for_steps_sliding_layers(step):
    from sglang.srt.configs.model_config import ModelConfig

    os.environ["HF_MODULES_CACHE"] = str(step.parent)
    config = ModelConfig.from_server_args(resolve(step, "--trust-remote-code"))
    assert (config.num_attention_heads, config.get_max_num_attention_heads()) == (4, 6)


@pytest.fixture
def named_like_mistrals_own(tmp_path):
    pack, _, _ = writers.write_family("mistral4", "stock", tmp_path)
    config = json.loads((pack / "config.json").read_text())
    config["text_config"]["rope_parameters"] |= {"factor": 128, "mscale": 1, "mscale_all_dim": 1}
    (pack / "config.json").write_text(json.dumps(config))
    (pack / "params.json").write_text("{}")
    return pack.rename(tmp_path / "Mistral-Small-4-exl3")


@pytest.mark.in_sglang
def test_mistral_4_gets_its_own_attention_scales_under_any_name(named_like_mistrals_own):
    with worker(named_like_mistrals_own, "cpu") as runner:
        model = runner.model.model
    assert model.layers[0].self_attn.scaling == 128**-0.5
    assert model.llama_4_scaling_config == {"beta": 0.5, "original_max_position_embeddings": 8}

    # One token at three positions, in the form of attention that prompts take.
    attention, x = model.layers[0].self_attn, torch.randn(1, 256).bfloat16().repeat(3, 1)
    latents = attention.prepare_qkv_latent(x, None)
    context = "sglang.srt.models.deepseek_common.attention_forward_methods.forward_mha"
    with (
        mock.patch(f"{context}.get_attn_tp_context") as shared,
        # SGLang 0.5.23 and 1.0.1 ask for the backend in different ways.
        mock.patch(f"{context}.resolve_attn_backend", return_value=None, create=True),
        mock.patch(f"{context}.get_attn_backend", **{"return_value.resolve.return_value": None}),
        mock.patch.object(attention, "_set_mla_kv_buffer"),
    ):
        shared.return_value.fetch_qkv_latent.return_value = latents
        batch = mock.Mock(mha_one_shot=False)
        queries = attention.forward_normal_prepare(torch.tensor([7, 8, 24]), x, batch, None)[0]
    sizes = queries.float().flatten(1).norm(dim=1)
    expected = 1 + 0.5 * torch.tensor([1.0, 2, 4]).log()
    torch.testing.assert_close(sizes / sizes[0], expected, rtol=0.01, atol=0)


@pytest.fixture(params=["qwen3_vl_moe", "gpt_oss", "gemma4", "mistral4"])
def with_kept_layer(request, tmp_path):
    pack, _, published = writers.write_family(request.param, "stock", tmp_path)

    def is_kept(name):
        return ".layers.0." in name and ROUTED.search(name)

    with edited_tensors(pack) as tensors:
        for name in [*filter(is_kept, tensors)]:
            del tensors[name]
        source = load_file(published / "model.safetensors")
        tensors |= {name: it for name, it in source.items() if is_kept(name)}
    return pack, torch.stack([it.down for it in Source(published).dense_experts(0, CPU)]).tolist()


@pytest.mark.thorough
@pytest.mark.in_sglang
def test_a_kept_layer_gets_its_stacks_the_right_way_round(with_kept_layer):
    pack, downs = with_kept_layer
    with worker(pack, "cpu") as runner:
        (found,) = (
            it for name, it in runner.model.named_parameters() if name.endswith("w2_weight")
        )
    assert torch.equal(found.float(), torch.tensor(downs))
