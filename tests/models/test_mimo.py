"""MiMo-V2's fused attention, its towers, and the KV-cache scales that only its class takes."""

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import read_json, write_json
from tests.backend.in_process import resolve
from tests.backend.models import edited_tensors
from tests.models.stand_ins import unpack, worker
from tests.models.test_books_rules import change_config
from tests.models.writers import _quantize_dense, write_family

FUSED = {"attention_projection_layout": "fused_qkv"}
MODULES = [f"model.layers.{layer}.self_attn.qkv_proj" for layer in range(2)]


@pytest.fixture
def pack(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path))
    return write_family("mimo_v2", "experts-only", tmp_path)[0]


def resolved_model(pack, arguments=""):
    from sglang.srt.arg_groups.overrides import model_config_of

    return model_config_of(resolve(pack, f"--trust-remote-code {arguments}"))


def fuse(tensors):
    """In two shards, as the model has two KV heads."""
    for module in MODULES:
        parts = [tensors.pop(f"{module.replace('qkv', it)}.weight").chunk(2) for it in "qkv"]
        tensors[f"{module}.weight"] = torch.cat([it[shard] for shard in (0, 1) for it in parts])


def test_sliding_layers_have_as_many_shards_as_the_others(pack):
    spec = model_spec(read_json(pack / "config.json") | {"hybrid_layer_pattern": [0, 1]})
    names = *MODULES, "model.mtp.layers.0.self_attn.qkv_proj"
    rows = [spec.family.qkv_rows(spec.text_config, name) for name in names]
    assert rows == [[256, 128, 64] * 2, [256, 256, 128] * 2, [256, 256, 128] * 2]


@pytest.mark.in_sglang
def test_one_rank_sorts_the_shards_of_a_16_bit_matrix_and_of_a_trellis(pack):
    change_config(pack, FUSED)
    with edited_tensors(pack) as tensors:
        fuse(tensors)
        plain, replaced = tensors[f"{MODULES[0]}.weight"], tensors.pop(f"{MODULES[1]}.weight")
        decoded = _quantize_dense(MODULES[1], replaced, {}, tensors, torch.Generator())
    order = [*range(256), *range(448, 704), *range(256, 384), *range(704, 832)]
    order += [*range(384, 448), *range(832, 896)]
    with worker(pack, "cpu") as runner:
        assert runner.model.stored_linears[MODULES[1]].is_packed
        unpack(runner.model)
        for module, stored in zip(MODULES, (plain, decoded), strict=True):
            weight = runner.model.get_submodule(module).weight
            torch.testing.assert_close(weight.bfloat16(), stored[order], rtol=2**-7, atol=1e-6)


@pytest.mark.in_sglang
def test_only_a_matrix_that_stays_fused_limits_the_ranks(pack):
    four = "--tp-size 4 --ep-size 4"
    change_config(pack, FUSED | {"architectures": ["MiMoV2ForCausalLM"]})
    assert resolved_model(pack, four).hf_config.attention_projection_layout == "split"
    with edited_tensors(pack) as tensors:
        fuse(tensors)
        for module in MODULES:
            tensors[f"{module}.weight"] = tensors[f"{module}.weight"].to(torch.float8_e4m3fn)
            tensors[f"{module}.weight_scale"] = torch.ones(896, 1)
    described = read_json(pack / "config.json")["quantization_config"]
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    change_config(pack, {"quantization_config": described | {"non_routed_quantization": fp8}})
    assert resolved_model(pack, "--tp-size 2").hf_config.attention_projection_layout == "fused_qkv"
    with pytest.raises(LagunaError, match=r"qkv_proj in this quantization .*--tp-size 2"):
        resolved_model(pack)
    with edited_tensors(pack) as tensors:
        for module in MODULES:
            del tensors[f"{module}.weight_scale"]
            tensors[f"{module}.weight_scale_inv"] = torch.ones(8, 2)
    resolved_model(pack)
    with pytest.raises(ValueError, match="TP=2-interleaved"):
        resolved_model(pack, four)


@pytest.mark.in_sglang
def test_a_fused_matrix_of_unknown_order_or_beside_its_parts_is_refused(pack):
    with edited_tensors(pack) as tensors:
        apart = dict(tensors)
        fuse(tensors)
    with pytest.raises(LagunaError, match="set attention_projection_layout to fused_qkv"):
        resolved_model(pack)
    with edited_tensors(pack) as tensors:
        tensors |= apart
    with pytest.raises(LagunaError, match="qkv_proj is stored twice over"):
        resolved_model(pack)


def add_towers(pack):
    towers = {"vision_config": {"depth": 1}, "audio_config": {"audio_channels": 1}}
    change_config(pack, towers | {"architectures": ["MiMoV2ForCausalLM"]})
    with edited_tensors(pack) as tensors:
        tensors["visual.merger.ln_q.weight"] = torch.ones(8)


@pytest.mark.in_sglang
def test_a_pack_without_the_audio_tower_serves_text(pack):
    add_towers(pack)
    with worker(pack, "cpu") as runner:
        assert not runner.model_config.is_multimodal and not hasattr(runner.model, "visual")


@pytest.mark.in_sglang
def test_the_server_takes_images_only_if_the_model_builds_its_towers(pack):
    def takes_images(overrides="{}"):
        model = resolved_model(pack, f"--json-model-override-args {overrides}")
        assert model.is_multimodal == (model.hf_config.audio_config is not None)
        return model.is_multimodal

    add_towers(pack)
    with edited_tensors(pack) as tensors:
        tensors["speech_embeddings.0.weight"] = torch.ones(8, 8)
    assert not takes_images()
    (pack / "audio_tokenizer").mkdir()
    assert takes_images()
    assert not takes_images('{"language_model_only":true}')
    assert not takes_images('{"audio_config":null}')


@pytest.mark.in_sglang
def test_a_file_of_kv_scales_wins_over_the_checkpoints(pack):
    from sglang_laguna.backend.kv_scales import keep_given_scales

    with edited_tensors(pack) as tensors:
        for module in MODULES:
            tensors |= {module.replace("qkv_proj", f"{it}_scale"): torch.ones(1) for it in "kv"}
    scales = {"dtype": "float8_e4m3fn", "scaling_factor": {"0": {"0": 2.0, "1": 4.0}}}
    write_json(path := pack.parent / "scales.json", {"model_type": "", "kv_cache": scales})
    arguments = f"--kv-cache-dtype fp8_e4m3 --quantization-param-path {path}"
    with worker(pack, "cpu", arguments) as runner:
        for layer, expected in zip(runner.model.model.layers, (2, 4), strict=True):
            attention = layer.self_attn.attn
            assert attention.k_scale.item() == attention.v_scale_float == expected
        attention.k_scale = None
        with pytest.raises(LagunaError, match="remove --quantization-param-path"):
            keep_given_scales(runner.model, path)
