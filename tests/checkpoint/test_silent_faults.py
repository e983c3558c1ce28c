"""Packs whose every file is well formed, but which would give wrong numbers."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.checkpoint.up_scale import UP_SCALE
from sglang_laguna.convert.quantizers.nvfp4 import round_expert
from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.testing.packs import matrix_tensors
from sglang_laguna.testing.writers import write_hybrid
from tests.checkpoint import packs
from tests.checkpoint.test_layouts import LIMITS, error

E = "model.layers.0.mlp.experts"
O_PROJ = "model.layers.0.self_attn.o_proj"
ONE, FP8 = torch.ones(1), torch.ones(128, 128).to(torch.float8_e4m3fn)


def described(description, kind="mcg/3"):
    pack = packs.Pack(128, quantization_config={"quant_method": "exl3"} | description)
    for expert in range(packs.EXPERTS):
        pack.add_tail(expert, kind)
    pack.trellis(O_PROJ, kind, packs.HIDDEN, 128)
    return pack


@pytest.mark.parametrize(
    ("make", "marker"),
    [
        (lambda: described({"codebook": "mcg"}), f"{E}.1.up_proj.mcg"),
        (lambda: described({"codebook": " MUL1"}, "mul1/3"), f"{O_PROJ}.mul1"),
        (lambda: described({"mcg_multiplier": 0xCBAC1FED}), f"{O_PROJ}.mcg"),
        (packs.r7_shared, f"{E}.3.down_proj.mcg"),
        (packs.selective, f"{E}.3.down_proj.rank2.mcg"),
    ],
)
def test_a_matrix_that_lost_its_marker_is_refused(tmp_path, refused, make, marker):
    pack = make()
    del pack.tensors[marker]
    with refused(f"{marker.rpartition('.')[0]}.trellis has no marker"):
        open_checkpoint(pack.write(tmp_path))


def test_a_pack_that_shows_a_mix_of_codebooks_may_have_3inst(tmp_path, refused):
    pack = packs.experts_only(128)
    pack.config["quantization_config"]["codebook"] = "mcg"
    assert error(pack, pack.write(tmp_path)) < LIMITS["cpu"]
    pack = described({"codebook": "mcg"})
    del pack.tensors[f"{O_PROJ}.mcg"]
    listed = {f"{O_PROJ}.trellis": {}}
    storage = {"tensor_storage": {O_PROJ: {"stored_tensors": listed}}}
    layout = open_checkpoint(pack.write(tmp_path, quantization_config=storage)).layout
    assert {it.codebook.name for it in layout.dense[O_PROJ].encodings} == {"3inst"}
    listed[f"{O_PROJ}.mul1"] = {}
    with refused("quantization_config.json says mul1"):
        open_checkpoint(pack.write(tmp_path, quantization_config=storage))


@pytest.mark.parametrize("whole", [False, True], ids=["page", "whole"])
@pytest.mark.parametrize("field", [0, 1], ids=["codes", "scales"])
@pytest.mark.parametrize(("expert", "projection"), [(1, 0), (2, 2), (3, 2)])
def test_zeroed_four_bit_floats_are_refused(tmp_path, refused, expert, projection, field, whole):
    checkpoint = open_checkpoint(packs.experts_only_with_hot().write(tmp_path))
    stored = checkpoint.layout.find(0, expert)[0].matrices[projection].tensors[field]
    packs.zero(stored, 0 if whole else stored.info.nbytes - 4096)
    for read in (
        lambda: checkpoint.read_layer(0, Placement(3, 4)),
        lambda: checkpoint.check_scales(0),
    ):
        with refused(stored.path, stored.name, "run of zeros"):
            read()


def test_the_published_layouts_hot_experts_are_checked_alike(folder, refused):
    checkpoint = open_checkpoint(folder)
    codes = checkpoint.layout.find(1, checkpoint.tiers(1)[0][0])[0].matrices[1].tensors[0]
    with refused(packs.zero(codes, 100, 4096), codes.name):
        checkpoint.read_layer(1)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-6])
def test_the_zeros_that_encoders_write_for_dead_channels_load(tmp_path, size):
    pack = packs.experts_only_with_hot()
    gate, up, down = (torch.randn(*it.shape, generator=pack.rng) for it in pack.expected[1])
    gate[:200] *= size
    down[:, :200] *= size
    for name, matrix in round_expert(DenseExpert(gate, 0 * up, down)).items():
        pack.tensors |= matrix_tensors(f"{E}.1.{name}_proj", matrix)
    # ModelOpt's scales underflow there, and its codes saturate. MXFP4's get the least exponent.
    for expert, code in [(2, 0), (3, 0xF7)]:
        pack.tensors[f"{E}.{expert}.up_proj.weight_scale"].view(torch.uint8)[:200] = 0
        pack.tensors[f"{E}.{expert}.up_proj.weight"][:200] = code
    checkpoint = open_checkpoint(pack.write(tmp_path))
    checkpoint.check_scales(0)
    assert sum(len(group.ids) for group in checkpoint.read_layer(0).hot) == 3


@pytest.mark.parametrize("value", [0.0, -1e-3, 1e30])
@pytest.mark.parametrize("name", ["1.up_proj.weight_global_scale", "3.down_proj.weight_scale_2"])
def test_a_global_scale_that_no_encoder_writes_is_refused(tmp_path, refused, name, value):
    pack = packs.experts_only_with_hot(128)
    pack.tensors[f"{E}.{name}"].fill_(value)
    checkpoint = open_checkpoint(pack.write(tmp_path))
    for read in (checkpoint.read_layer, checkpoint.check_scales):
        with refused(name, "must be finite, above"):
            read(0)


@pytest.mark.parametrize("bitmap", [{}, {"0": {"k": [3] * 4}}])
@pytest.mark.parametrize(("name", "maker"), [("sliced-hot", "modelopt"), ("padded", "mxfp4")])
def test_an_expert_in_both_forms_needs_a_bitmap(tmp_path, refused, name, maker, bitmap):
    pack = packs.PACKS[name]()
    pack.add_hot(0, maker)
    with refused(f"{E}.0.gate_proj.weight", "a trellis too"):
        open_checkpoint(pack.write(tmp_path, tier_bitmap=bitmap))


def test_originals_beside_their_trellises_are_needless(tmp_path, edit_json):
    pack = described({})
    expected = dict(pack.expected)
    pack.add_hot(0, "mxfp4")
    pack.tensors |= {f"{E}.1.up_proj.weight": FP8, f"{E}.1.up_proj.weight_scale_inv": ONE}
    pack.tensors |= {f"{E}.2.up_proj.input_scale": ONE, f"{O_PROJ}.weight_scale_inv": ONE}
    pack.expected = expected
    with edit_json(pack.write(tmp_path) / "model.safetensors.index.json") as index:
        for name in [name for name in index["weight_map"] if ".weight" in name and ".0." in name]:
            del index["weight_map"][name]
    assert error(pack, tmp_path) < LIMITS["cpu"]
    assert open_checkpoint(tmp_path).layout.other_names == ["model.norm.weight"]


STRAYS = [
    ("experts-only", {f"{E}.0.up_proj.scale": ONE}),
    ("experts-only", {f"{E}.0.up_proj.rank0.suh": ONE}),
    ("experts-only", {f"{E}.0.up_proj.su": ONE}),
    ("experts-only", {f"{E}.gate_up_proj": ONE}),
    ("experts-only", {f"{E}.0.norm.weight": ONE}),
    ("hot", {f"{E}.1.up_proj.mcg": ONE}),
    ("hot", {f"{E}.2.up_proj.weight_scale_inv": ONE}),
    ("sliced-hot", {f"{E}.0.up_proj.rank5.trellis": ONE}),
    ("shared-h", {f"{E}.shared_h.up_proj.rank0.svh": ONE}),
    ("r7-shared", {f"{E}.r7_shared.gate_svh": ONE}),
    ("experts-only", {f"{O_PROJ}.weight_scale_inv": ONE}),
    ("experts-only", {"lm_head.weight_scale": ONE, "lm_head.weight": torch.ones(2, 2).half()}),
    ("experts-only", {f"{O_PROJ}.scale": ONE, f"{O_PROJ}.weight": torch.ones(2, 2).half()}),
]


@pytest.mark.parametrize(("name", "added"), STRAYS, ids=[next(iter(it)) for _, it in STRAYS])
def test_a_tensor_that_nothing_would_read_is_refused(tmp_path, refused, name, added):
    pack = packs.PACKS[name]()
    pack.tensors |= added
    with refused(next(iter(added))):
        open_checkpoint(pack.write(tmp_path))


def test_a_linear_in_another_codebook_is_not_taken_for_3inst(tmp_path, refused):
    pack = described({})
    pack.tensors[f"{O_PROJ}.sqg"] = pack.tensors.pop(f"{O_PROJ}.mcg")
    with refused(f"{O_PROJ}.sqg names an unknown codebook"):
        open_checkpoint(pack.write(tmp_path))


def test_codes_in_a_module_that_is_described_as_unquantized_are_refused(tmp_path, refused):
    rest = {"quant_method": "fp8", "ignored_layers": [name := "model.layers.0.self_attn.q_proj"]}
    pack = described({"non_routed_quantization": rest})
    pack.tensors |= {f"{name}.weight": FP8, f"{name}.weight_scale_inv": ONE}
    with refused(f"calls {name} unquantized"):
        open_checkpoint(pack.write(tmp_path))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("model-00001.safetensors", "model.layers.1.self_attn.o_proj.weight_scale"),
        ("model-00001.safetensors", "model.layers.1.mlp.experts.8.up_proj.weight_packed"),
        ("tail/*/*/*.safetensors", "up_proj.rank0.scale"),
    ],
)
def test_the_published_layout_refuses_strays_too(folder, edit_tensors, refused, file, name):
    with edit_tensors(max(folder.glob(file))) as (tensors, _):
        tensors[name] = ONE
    with refused(name):
        open_checkpoint(folder)


def test_each_expert_of_a_kept_layer_needs_what_any_has(model, tmp_path, edit_tensors, refused):
    write_hybrid(replace(model, kept_layers=(1,)), tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with edit_tensors(tmp_path / "model-00001.safetensors") as (tensors, _):
        del tensors[name := "model.layers.1.mlp.experts.0.gate_proj.input_global_scale"]
    with refused(f"{name}' is missing"):
        open_checkpoint(tmp_path)


@pytest.fixture
def laguna(tmp_path):
    """exllamav3 wrote it, so up is divided by 128 in both of its layers."""
    return shutil.copytree(packs.GOLDEN / "packs/laguna-mul1", tmp_path / "laguna")


def test_a_leftover_setting_does_not_outrank_a_clear_ratio(laguna, monkeypatch, refused):
    monkeypatch.setenv(UP_SCALE, "128")
    assert open_checkpoint(laguna).up_scales == {1: 128, 2: 128}
    monkeypatch.setenv(UP_SCALE, "1")
    with refused(f"{UP_SCALE} is 1", "which means 128; unset it"):
        open_checkpoint(laguna)


@pytest.mark.parametrize("setting", ["", "128"])
@pytest.mark.parametrize("layers", [None, [2]])
def test_layers_must_agree_on_the_factor(
    laguna, edit_tensors, monkeypatch, refused, layers, setting
):
    monkeypatch.setenv(UP_SCALE, setting)
    with edit_tensors(laguna / "model.safetensors") as (tensors, _):
        for expert in range(8):
            tensors[f"model.layers.2.mlp.experts.{expert}.up_proj.svh"] *= 128
    with refused("divided by 128 in layer 1, but not in layer 2"):
        open_checkpoint(laguna, layers=layers)


def test_the_fingerprint_follows_the_weights_and_not_the_shards(tmp_path):
    def fingerprint(name=None, shards=2):
        pack = packs.sliced_with_hot()
        pack.trellis(O_PROJ, "mcg/3", packs.HIDDEN, 128)
        pack.shards = [f"model-{part}.safetensors" for part in range(shards)]
        if name:
            pack.tensors[name].view(-1).view(torch.uint8)[::2] ^= 1
        return open_checkpoint(pack.write(tmp_path / f"{name}-{shards}")).layout.fingerprint

    experts = ["3.down_proj.rank3.trellis", "0.up_proj.rank1.svh", "2.up_proj.weight"]
    changed = [*(f"{E}.{name}" for name in experts), f"{O_PROJ}.trellis", "model.norm.weight"]
    assert len({fingerprint(name) for name in (None, *changed)}) == 1 + len(changed)
    assert fingerprint(shards=3) == fingerprint()


def test_the_fingerprint_covers_a_published_tail(folder, edit_tensors):
    before = open_checkpoint(folder).layout.fingerprint
    assert open_checkpoint(folder, layers=[1]).layout.fingerprint == before
    with edit_tensors(max(folder.rglob("expert-*"))) as (tensors, _):
        tensors["down_proj.rank1.trellis"] ^= 1
    assert open_checkpoint(folder).layout.fingerprint != before


@pytest.mark.parametrize(
    ("key", "even", "uneven"),
    [
        ("routed_experts_per_layer", {"0": "4"}, {"0": 3}),
        ("num_routed_experts_per_layer", [0, 4, None], [4, 3]),
    ],
)
def test_layers_that_were_pruned_unevenly_are_refused_by_that_key(
    tmp_path, refused, key, even, uneven
):
    pack = packs.experts_only(128, **{key: even})
    assert open_checkpoint(pack.write(tmp_path)).layers == [0]
    (tmp_path / "config.json").write_text(json.dumps(pack.config | {"text_config": {key: uneven}}))
    with refused(f"config.json: {key} gives layers different counts"):
        open_checkpoint(tmp_path, weights=False)


def test_vllms_name_for_deepseeks_fp8_becomes_sglangs(tmp_path):
    rest = {"quant_method": "deepseek_v4_fp8", "weight_block_size": [32, 32]}
    pack = described({"non_routed_quantization": rest})
    pack.tensors |= {"layers.0.attn.wkv.weight": FP8, "layers.0.attn.wkv.scale": ONE}
    for weights in (False, True):
        layout = open_checkpoint(pack.write(tmp_path), weights=weights).layout
        assert layout.other_quantization == rest | {"quant_method": "fp8"}


@pytest.mark.parametrize("name", ["experts-only", "selective"])
def test_a_layer_that_the_config_lacks_is_not_dropped(tmp_path, refused, name):
    pack = packs.PACKS[name]()
    pack.experts = "model.layers.1.mlp.experts"
    pack.add_tail(0, "mcg/3")
    with refused("model.layers.1.", "beyond config.json's 1 layers"):
        open_checkpoint(pack.write(tmp_path))
