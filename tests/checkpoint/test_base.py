"""Hot experts, and the checks of the base that holds them."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS, MODELOPT, read_quantization
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.moe import fused_moe
from sglang_laguna.storage.tensor_folder import INDEX_NAME, TensorFolder, write_index
from sglang_laguna.testing.writers import write_hybrid, write_stock

FLAVOURS = pytest.mark.parametrize("flavour", [COMPRESSED_TENSORS, MODELOPT], ids=lambda f: f.name)
SHARD = "model-00001.safetensors"


@pytest.fixture(scope="module")
def hot(model):
    return max(model.tier_map().layers[1].hot)


@pytest.fixture(scope="module")
def prefix(hot):
    return f"model.layers.1.mlp.experts.{hot}"


def assert_same_experts(found, expected):
    assert sorted(found.ids) == sorted(expected.ids)
    for slot, expert in enumerate(expected.ids):
        for projection in ("gate", "up", "down"):
            ours = getattr(found, projection)[found.ids.index(expert)]
            theirs = getattr(expected, projection)[slot]
            assert torch.equal(ours.codes, theirs.codes)
            assert torch.equal(ours.scales.view(torch.uint8), theirs.scales.view(torch.uint8))
            assert ours.multiplier == theirs.multiplier


@FLAVOURS
def test_threads_that_share_a_checkpoint_read_the_exact_values(model, tmp_path, flavour):
    model = replace(model, flavour=flavour)
    write_hybrid(model, tmp_path, compact=False)
    checkpoint, layers = open_checkpoint(tmp_path), [1, 2] * 4
    with ThreadPoolExecutor(len(layers)) as pool:
        found = pool.map(lambda layer: checkpoint.read_layer(layer).hot[0], layers)
    for layer, experts in zip(layers, found, strict=True):
        assert_same_experts(experts, model.layer_weights(layer).hot[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@FLAVOURS
def test_gate_and_up_keep_global_scales_ten_times_apart(
    model, tmp_path, hot, prefix, edit_tensors, flavour, device
):
    write_hybrid(replace(model, flavour=flavour), tmp_path)
    divisors = {"gate": 1702.4, "up": 17024.0, "down": 3072.0}
    with edit_tensors(tmp_path / SHARD) as (tensors, _):
        for (name, divisor), shape in zip(divisors.items(), [(), (1,), ()], strict=True):
            value = divisor if flavour.divides else 1 / divisor
            tensors[f"{prefix}.{name}_proj.{flavour.global_scale}"] = torch.full(shape, value)

    def decode(name):
        codes = tensors[f"{prefix}.{name}_proj.{flavour.codes}"].long()
        nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(1)
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles % 8] * (1 - nibbles // 8 * 2)
        scales = tensors[f"{prefix}.{name}_proj.weight_scale"].double()
        return (values * scales.repeat_interleave(16, 1) / divisors[name]).T

    x = torch.randn(4, model.hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    gate, up = x.double() @ decode("gate"), x.double() @ decode("up")
    expected = (gate * gate.sigmoid() * up) @ decode("down")
    layer = prepare_layer(open_checkpoint(tmp_path).read_layer(1), device)
    inputs = (tensor.to(device) for tensor in (x, torch.ones(4, 1), torch.full((4, 1), hot)))
    error = (fused_moe(*inputs, layer).cpu() - expected).norm() / expected.norm()
    assert error < (1e-5 if device == "cpu" else 5e-3)


def scale_bytes(*values):
    return torch.tensor(values, dtype=torch.uint8).repeat(2048)[:2048].view(256, 8)


def test_every_finite_scale_byte_is_kept(folder, hot, prefix, edit_tensors):
    stored = scale_bytes(*range(0x7F), *range(0x80, 0xFF))
    with edit_tensors(folder / SHARD) as (tensors, _):
        tensors[f"{prefix}.up_proj.weight_scale"] = stored.view(torch.float8_e4m3fn)
    experts = open_checkpoint(folder).read_layer(1).hot[0]
    assert torch.equal(experts.up.scales[experts.ids.index(hot)].view(torch.uint8), stored)


@pytest.mark.parametrize(
    ("suffix", "tensor"),
    [
        ("weight_scale", scale_bytes(1, 0x7F).view(torch.float8_e4m3fn)),
        ("weight_scale", scale_bytes(1, 0xFF).view(torch.float8_e4m3fn)),
        *(("weight_global_scale", torch.tensor([bad])) for bad in (0.0, torch.inf, torch.nan)),
    ],
)
def test_a_scale_that_is_not_finite_is_refused(
    folder, prefix, edit_tensors, refused, suffix, tensor
):
    with edit_tensors(folder / SHARD) as (tensors, _):
        tensors[name := f"{prefix}.up_proj.{suffix}"] = tensor
    checkpoint = open_checkpoint(folder)
    for check in (checkpoint.read_layer, checkpoint.check_scales):
        with refused(folder / SHARD, name):
            check(1)


@pytest.mark.parametrize(
    ("suffix", "tensor", "cause"),
    [
        ("weight_packed", None, "is missing"),
        ("weight_scale", None, "is missing"),
        ("weight_global_scale", None, "is missing"),
        ("weight_packed", torch.zeros(256, 32, dtype=torch.uint8), "must be uint8 [256, 64]"),
        ("weight_scale", torch.zeros(256, 8, dtype=torch.uint8), "must be float8_e4m3fn"),
        ("weight_global_scale", torch.ones(2), "one floating-point number"),
        ("weight", torch.zeros(256, 128).bfloat16(), "kept_layers"),
        ("bias", torch.zeros(256), "expert biases"),
        ("pre_quant_scale", torch.ones(128), "per-channel input scales"),
    ],
)
def test_a_bad_hot_tensor_is_refused_at_opening(
    folder, prefix, edit_tensors, refused, suffix, tensor, cause
):
    with edit_tensors(folder / SHARD) as (tensors, _):
        tensors[name := f"{prefix}.up_proj.{suffix}"] = tensor
        if tensor is None:
            del tensors[name]
    with refused(folder, name, cause):
        open_checkpoint(folder)


def test_the_index_may_list_absent_shards_of_tail_experts_only(folder, model, edit_json, refused):
    tail = f"model.layers.1.mlp.experts.{model.tier_map().layers[1].tail[0]}"
    with edit_json(folder / INDEX_NAME) as index:
        index["weight_map"][f"{tail}.up_proj.weight_packed"] = "gone.safetensors"
    assert_same_experts(open_checkpoint(folder).read_layer(1).hot[0], model.layer_weights(1).hot[0])
    (folder / "model-00000.safetensors").unlink()
    with refused("'model-00000.safetensors' is missing"):
        open_checkpoint(folder)


def test_a_dense_tensor_that_its_shard_lacks_is_refused(folder, edit_tensors, refused):
    with edit_tensors(folder / SHARD) as (tensors, _):
        del tensors[name := "model.layers.1.self_attn.q_proj.weight"]
    with refused(folder, f"{name}' is missing"):
        open_checkpoint(folder)


def test_empty_and_scalar_tensors_are_read(folder, edit_tensors):
    odd = {"empty": torch.ones(0, 4), "scalar": torch.tensor(2.5).bfloat16()}
    with edit_tensors(folder / SHARD) as (tensors, _):
        tensors.update(odd)
    torch.testing.assert_close({name: TensorFolder(folder).read(name) for name in odd}, odd)


def test_a_name_in_the_index_never_leads_out_of_the_folder(folder, edit_json, refused):
    shutil.move(folder / SHARD, folder.parent / SHARD)
    with edit_json(folder / INDEX_NAME) as index:
        names = [name for name, shard in index["weight_map"].items() if shard == SHARD]
        index["weight_map"].update(dict.fromkeys(names, f"../{SHARD}"))
    with refused(f"'../{SHARD}' is missing"):
        open_checkpoint(folder)


def test_stray_shards_count_only_without_an_index(folder, refused):
    shutil.copy(folder / SHARD, folder / "old.safetensors")
    assert len(TensorFolder(folder).shards) == 3
    (folder / INDEX_NAME).unlink()
    with refused("old.safetensors", f"also in {SHARD}"):
        TensorFolder(folder)


def test_a_truncated_shard_is_refused(folder, refused):
    os.truncate(folder / SHARD, 100_000)
    with refused(folder / SHARD, "truncated"):
        open_checkpoint(folder)


def test_the_fingerprint_fits_any_form_of_its_base_and_no_other(
    model, pristine, tmp_path, monkeypatch, refused
):
    monkeypatch.setenv("LAGUNA_HYBRID_TAIL_DIR", str(pristine / "tail"))
    write_stock(replace(model, flavour=MODELOPT), tmp_path / "same")
    assert open_checkpoint(tmp_path / "same").layout.tier_map.base_fingerprint
    write_stock(replace(model, seed=1), tmp_path / "other")
    with refused(tmp_path / "other", "another model or revision"):
        open_checkpoint(tmp_path / "other")


def test_a_compacted_layer_cannot_be_marked_kept(folder, map_path, edit_json, refused):
    with edit_json(map_path) as document:
        del document["layers"]["2"], document["base_fingerprint"]
        document.update(tier="custom", kept_layers=[2])
    with refused("model.layers.2.mlp.experts.", "is missing"):
        open_checkpoint(folder)


@FLAVOURS
def test_kept_layers_may_be_nvfp4_or_bf16(model, tmp_path, refused, flavour):
    mixed = replace(model, sparse_layers=3, kept_layers=(1, 3), bf16_layers=(3,), flavour=flavour)
    write_hybrid(mixed, tmp_path, guard=True)
    checkpoint = open_checkpoint(tmp_path)
    assert [layer in checkpoint.kept_layers for layer in (1, 2, 3)] == [True, False, True]
    assert checkpoint.layout.tail_in_base(2) == []
    excluded = checkpoint.layout.quantization.excludes
    assert [excluded(mixed.spec.matrix_name(n, 0, "up")) for n in (1, 2, 3)] == [False, False, True]
    with refused("layer 3 is a kept layer"):
        checkpoint.read_layer(3)


def test_modelopt_may_be_described_by_hf_quant_config_alone(model, tmp_path, edit_json):
    write_hybrid(replace(model, flavour=MODELOPT), tmp_path)
    with edit_json(tmp_path / "config.json") as config:
        del config["quantization_config"]
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.layout.flavour == MODELOPT
    assert checkpoint.layout.quantization.excludes("model.layers.1.mlp.shared_expert.up_proj")
    assert_same_experts(checkpoint.read_layer(2).hot[0], model.layer_weights(2).hot[0])


def transforms(*locations):
    applications = [{"targets": ["Linear"], "location": location} for location in locations]
    return {
        "transform_config": {"config_groups": {"R1": {"type": "hadamard", "apply": applications}}}
    }


def mixed_precision(algorithm):
    layers = {"lm_head": "FP8", "model.layers.1.mlp.experts": algorithm}
    layers = {module: {"quant_algo": name} for module, name in layers.items()}
    return MODELOPT.config([]) | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("flavour", "description"),
    [
        (COMPRESSED_TENSORS, transforms("weight_input", "weight_output")),
        (MODELOPT, mixed_precision("NVFP4")),
    ],
    ids=["folded-rotation", "mixed-precision"],
)
def test_descriptions_that_leave_the_experts_plain_nvfp4_load(
    model, tmp_path, edit_json, flavour, description
):
    write_hybrid(replace(model, flavour=flavour), tmp_path)
    with edit_json(tmp_path / "config.json") as config:
        config["quantization_config"] |= description
    assert_same_experts(
        open_checkpoint(tmp_path).read_layer(1).hot[0], model.layer_weights(1).hot[0]
    )


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        (COMPRESSED_TENSORS.config([]) | {"transform_config": {"a": 1}}, "transform_config"),
        (COMPRESSED_TENSORS.config([]) | transforms("weight_input", "input"), "at 'input'"),
        (mixed_precision("FP8"), "must be NVFP4"),
        (COMPRESSED_TENSORS.config([]) | {"format": "pack-quantized"}, "nvfp4-pack-quantized"),
        (MODELOPT.config([]) | {"quant_algo": "NVFP4_AWQ"}, "must be NVFP4"),
        ({"quant_method": "fp8"}, "compressed-tensors or modelopt"),
    ],
)
def test_other_quantizations_are_refused(tmp_path, refused, description, cause):
    with refused(tmp_path / "config.json", cause):
        read_quantization(tmp_path, {"quantization_config": description})


def test_an_empty_transform_config_is_no_transform(tmp_path):
    config = {"quantization_config": COMPRESSED_TENSORS.config([]) | {"transform_config": {}}}
    assert read_quantization(tmp_path, config).flavour == COMPRESSED_TENSORS


def test_a_fresh_index_describes_the_shards(folder, edit_json):
    write_index(folder)
    stored = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    with edit_json(folder / INDEX_NAME) as index:
        assert index["weight_map"] == {name: file for file in stored for name in stored[file]}
        sizes = [tensor.nbytes for tensors in stored.values() for tensor in tensors.values()]
        assert index["metadata"]["total_size"] == sum(sizes)


@pytest.mark.parametrize("stale", ["model-00000.safetensors", "model-00002.safetensors"])
def test_the_index_decides_between_two_copies(folder, edit_tensors, stale):
    current = TensorFolder(folder).read(name := "model.layers.1.input_layernorm.weight")
    with edit_tensors(folder / stale) as (tensors, _):
        tensors[name] = torch.zeros_like(current)
    assert torch.equal(TensorFolder(folder).read(name), current)


def test_a_stale_index_is_passed_over_beside_a_whole_file_and_named_otherwise(folder, refused):
    shards = list(folder.glob("*.safetensors"))
    tensors = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    save_file(tensors, folder / "model.safetensors")
    for shard in shards:
        shard.unlink()
    assert set(open_checkpoint(folder).tensors.names) == set(tensors)
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    with refused(folder / INDEX_NAME):
        open_checkpoint(folder)


def test_a_shard_may_hold_120_000_tensors(tmp_path):
    header = {
        f"t{at}": {"dtype": "U8", "shape": [1, 1], "data_offsets": [at, at + 1]}
        for at in range(120_000)
    }
    text = json.dumps(header).encode()
    body = bytes(at % 251 for at in range(120_000))
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + body)
    assert TensorFolder(tmp_path).read("t119999").item() == 119_999 % 251
