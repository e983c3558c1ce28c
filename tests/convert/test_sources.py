"""Sources in the types that they are published in."""

import pytest
import torch
import transformers

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.sources.model import empty_model
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.fp8 import Fp8Matrix
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.storage.files import read_json
from sglang_laguna.storage.tensor_folder import TensorFolder
from tests.convert.cases import convert, edited_copy, later, relative, same_bytes

CPU = torch.device("cpu")
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def fp8(rows, columns, suffix):
    def quantize(name, weight):
        *stack, outputs, inputs = weight.shape
        counts = -(-outputs // rows), -(-inputs // columns)
        scales = weight.std().float() / 50 * (1 + 3 * torch.rand(*stack, *counts))
        spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        spread = spread[..., :outputs, :inputs]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {name: codes, name + suffix: scales}, codes.float() * spread

    return quantize


def mxfp4(codes_name, scales_name, scales_type):
    def quantize(name, weight):
        outputs, inputs = weight.shape
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        scales = torch.randint(121, 123, (outputs, inputs // 32), dtype=torch.uint8)
        module = name.removesuffix("weight")
        stored = {module + codes_name: codes, module + scales_name: scales.view(scales_type)}
        return stored, Mxfp4Matrix(codes, scales).dequantize()

    return quantize


KINDS = {  # the model, what is done to its experts and to one other matrix, and the description
    "fp16": ("qwen", lambda name, w: ({name: w.half()}, w.half().float()), ...),
    "block FP8": ("padded", fp8(128, 128, "_scale_inv"), BLOCK_FP8),
    "stacked block FP8": ("granite", fp8(128, 128, "_scale_inv"), BLOCK_FP8),
    "per-channel FP8": ("qwen", fp8(1, 999, "_scale"), COMPRESSED),
    "MXFP4": ("qwen", mxfp4("weight_packed", "weight_scale", torch.uint8), COMPRESSED),
    "DeepSeek's MXFP4": ("qwen", mxfp4("weight", "scale", torch.float8_e8m0fnu), BLOCK_FP8),
}


@pytest.fixture
def twins(sources, tmp_path):
    """A quantized source, and an fp32 one with the same values."""

    def twins(kind):
        (model, quantize, description), values = KINDS[kind], {}
        plain = Source(sources(model))

        def to_quantized(tensors):
            torch.manual_seed(0)
            for name in (
                *(name for names in plain.expert_names.values() for name in names),
                Q_PROJ,
            ):
                stored, values[name] = quantize(name, tensors.pop(name))
                tensors |= stored

        folder = tmp_path / "quantized"
        edited_copy(plain.folder, folder, to_quantized, quantization_config=description)
        return folder, edited_copy(plain.folder, tmp_path / "fp32", lambda t: t.update(values))

    return twins


@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_source_converts_as_its_values_do(encoder, twins, text, tmp_path, out, kind):
    (folder, plain), options = twins(kind), {"bpw": 5.4 if kind == "block FP8" else 4, "rates": "4"}
    options["linear_bits"] = 16
    source, twin = Source(folder), Source(plain)
    assert torch.equal(source.read_dense(Q_PROJ, CPU), twin.read_dense(Q_PROJ, CPU))
    for experts in zip(source.dense_experts(1, CPU), twin.dense_experts(1, CPU), strict=True):
        assert all(map(torch.equal, *experts))
    convert(folder, out, text, stage=Stage.CALIBRATE, **options)
    for stage in (Stage.PLAN, Stage.ENCODE, Stage.PACK):  # the plan copies the weights as stored
        later(stage, folder, out)
    result = open_checkpoint(out)
    for group in result.read_layer(1).groups:
        wanted = twin.dense_experts(1, CPU)[group.ids[0]].padded()
        assert max(map(relative, group.dequantize(0), wanted)) < 0.12
    for name in source.base.names:
        if source.expert_layer(name) is None:
            assert same_bytes(result.tensors.read(name), source.base.read(name))
    described = result.config["quantization_config"].get("non_routed_quantization", ...)
    assert described == KINDS[kind][2]


def test_mxfp4_experts_stay_hot_at_their_true_size(encoder, twins, text, out):
    folder, _ = twins("DeepSeek's MXFP4")
    convert(folder, out, text, bpw=3.625, rates="3")
    result = open_checkpoint(out)
    assert sum(len(result.tiers(layer)[0]) for layer in result.layers) == 4  # of 8, at 4.25 bits
    assert set(map(str, result.encodings)) == {"mxfp4", "K3-mul1"}


@pytest.mark.parametrize("kind", ["per-channel FP8", "MXFP4"])
def test_a_tier_sends_other_quantized_sources_to_bpw(twins, text, out, kind):
    with pytest.raises(LagunaError, match="convert this model with --bpw"):
        convert(twins(kind)[0], out, text)
    assert not out.exists()


@pytest.mark.parametrize("shape", [(), (1,), (200,), (200, 1), (2, 3), (4, 6), (200, 12)])
def test_fp8_scales_of_any_published_shape_find_their_blocks(shape):
    scales = torch.rand(shape) + 1
    found = Fp8Matrix.of(torch.ones(200, 384).to(torch.float8_e4m3fn), scales).dequantize()
    assert found.unique().tolist() == scales.unique().tolist()
    if shape == (2, 3):  # the last block of rows is short
        assert (found[127, 127], found[128, 128]) == (scales[0, 0], scales[1, 1])


def test_a_config_in_which_transformers_saved_infinity_is_read(tmp_path):
    transformers.NemotronHConfig().save_pretrained(tmp_path)
    assert empty_model(Description(tmp_path)).config.time_step_limit[1] == torch.inf


def test_fp8_scales_that_fit_no_blocks_are_refused():
    with pytest.raises(LagunaError, match="5 scales fit no blocks of its 384 channels"):
        Fp8Matrix.of(torch.ones(200, 384).to(torch.float8_e4m3fn), torch.ones(2, 5))


@pytest.mark.parametrize("options", [{}, {"bpw": 3.0}], ids=["tier", "bpw"])
def test_cache_scales_rotary_tables_and_mtp_layers_pass_through(
    encoder, sources, text, tmp_path, out, capsys, options
):
    extras = {f"model.layers.1.self_attn.{name}_scale": torch.tensor(2.0) for name in "qkv"}
    extras["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    # Without a module of its own, an MTP layer looks like a last layer that config.json left out.
    extras["model.layers.2.enorm.weight"] = torch.ones(256)

    def add(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.1.")]:
            extras[name.replace("layers.1", "layers.2")] = tensors[name].clone()
        tensors |= extras

    folder = edited_copy(sources("qwen"), tmp_path / "source", add, num_nextn_predict_layers=1)
    assert convert(folder, out, text, **options)
    assert "MTP layers are copied" in capsys.readouterr().out
    assert all(same_bytes(TensorFolder(out).read(name), extras[name]) for name in extras)
    assert open_checkpoint(out).layers == [0, 1]
    if not options:
        assert Source(out).quantization.excludes("model.layers.2.mlp.experts.0.up_proj")


def test_config_groups_may_name_a_preset(encoder, sources, text, tmp_path, out):
    described = read_json(sources("mixed") / "config.json")["quantization_config"]
    described["config_groups"] = {"NVFP4": ["Linear"]}
    folder = edited_copy(sources("mixed"), tmp_path / "source", quantization_config=described)
    assert convert(folder, out, text)
    (group,) = read_json(out / "config.json")["quantization_config"]["config_groups"].values()
    assert (group["targets"], group["weights"]["num_bits"]) == (["Linear"], 4)
