"""The stock, experts-only and rank-sliced layouts give the weights that their files hold."""

import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import sglang_laguna
from sglang_laguna.checkpoint.dummy import DummyLayers
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.placement import WHOLE, Placement
from sglang_laguna.checkpoint.stored import even_form
from sglang_laguna.cli.inspect import command as inspect
from sglang_laguna.formats.encodings import NVFP4, Trellis
from sglang_laguna.formats.exl3 import rotate
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.moe import fused_moe
from sglang_laguna.storage.tensor_file import TensorFile
from sglang_laguna.testing.tolerance import OVERALL_LIMIT
from tests.checkpoint import packs
from tests.checkpoint.packs import EXPERTS, GOLDEN, HIDDEN, PACKS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LIMITS = {"cpu": 1e-5, "cuda": OVERALL_LIMIT}


def batch():
    rng = torch.Generator().manual_seed(0)
    weights, ids = torch.rand(16, EXPERTS, generator=rng).topk(2)
    return torch.randn(16, HIDDEN, generator=rng).bfloat16(), weights, ids


def error(pack, folder, device="cpu", tp=1, ep=1, slots=None):
    checkpoint, (x, weights, ids), total = open_checkpoint(folder), batch(), 0
    # Odd rows go to an expert's last replica.
    table = slots or range(EXPERTS)
    places = [[at for at, held in enumerate(table) if held == e] for e in range(EXPERTS)]
    routes = torch.tensor([[places[e][-(row % 2)] for e in ids[row]] for row in range(len(ids))])
    local = len(table) // ep
    for ep_rank in range(ep):
        mine = torch.where(routes // local == ep_rank, routes % local, -1)
        for tp_rank in range(tp):
            share = checkpoint.read_layer(0, Placement(tp_rank, tp, ep_rank, ep, slots))
            inputs = (tensor.to(device) for tensor in (x, weights, mine))
            total += fused_moe(*inputs, prepare_layer(share, device)).cpu()
    expected = pack.output(x, weights, ids)
    return (total - expected).norm() / expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PACKS)
def test_the_ranks_add_up_to_the_weights_that_exllamav3_decodes(name, device, tmp_path):
    pack = PACKS[name]()
    pack.write(tmp_path)
    written = sorted(tmp_path.iterdir())
    for tp, ep in [(1, 1), (2, 2), (3, 1), (4, 1), *[(6, 1)] * (pack.width > 640)]:
        assert error(pack, tmp_path, device, tp, ep) < LIMITS[device], (tp, ep)
    assert sorted(tmp_path.iterdir()) == written


def test_slots_may_be_shuffled_and_hold_replicas(tmp_path):
    pack = packs.sliced_with_hot()
    assert error(pack, pack.write(tmp_path), tp=3, ep=2, slots=(3, 2, 3, 0, 1, 2)) < LIMITS["cpu"]


def test_load_layer_reads_a_pack(tmp_path):
    pack = packs.experts_only(192)
    layer = sglang_laguna.load_layer(pack.write(tmp_path), 0, "cpu")
    x, *routes = batch()
    out = sglang_laguna.hybrid_moe(x.float(), *routes, layer)
    torch.testing.assert_close(out.double(), pack.output(x, *routes), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("width", "experts"), [(384, 128), (640, 512), (1408, 128), (2304, 384)])
def test_uneven_shares_differ_by_at_most_two_percent(width, experts):
    kinds = [even_form(NVFP4, width), even_form(Trellis(2), width)]
    forms = [kinds[expert % 2] for expert in range(experts)]
    for tp in range(2, min(width // 128, 8) + 1):
        ranks = [Placement(rank, tp).groups(forms, width) for rank in range(tp)]
        sizes = [sum(group.nbytes(4096) for group in groups) for groups in ranks]
        work = [sum(len(group.members) * group.form.width for group in groups) for groups in ranks]
        assert sum(work) == experts * width
        assert max(sizes) <= 1.02 * min(sizes) and max(work) <= 1.02 * min(work), tp


@pytest.mark.parametrize("placement", [Placement(1, 4), Placement(ep_rank=1, ep_size=4)], ids=repr)
@pytest.mark.parametrize("name", ["experts-only", "sliced-by-rate", "hot"])
def test_a_rank_reads_only_its_share(name, placement, tmp_path, monkeypatch):
    checkpoint = open_checkpoint(PACKS[name]().write(tmp_path))
    counts, preadv, copyto = Counter(), os.preadv, np.copyto

    def counted_read(*arguments):
        counts.update(read=(count := preadv(*arguments)))
        return count

    def counted_copy(out, mapped):
        counts.update(mapped=mapped.nbytes)
        copyto(out, mapped)

    monkeypatch.setattr(os, "preadv", counted_read)
    monkeypatch.setattr("numpy.copyto", counted_copy)
    monkeypatch.setattr(
        "sglang_laguna.checkpoint.reader.in_parallel", lambda f, items, _: map(f, items)
    )
    held = checkpoint.read_layer(0, placement).nbytes
    assert held == checkpoint.layer_bytes(0, placement) < 0.33 * checkpoint.layer_bytes(0)
    assert held <= counts.total() <= held + 4 * 3 * EXPERTS  # and the markers


def test_opening_reads_no_tensor(tmp_path, monkeypatch):
    packs.sliced_with_hot().write(tmp_path)
    for method in ("read_into", "mapped"):
        monkeypatch.delattr(TensorFile, method)
    assert open_checkpoint(tmp_path).tiers(0) == ([2], [0, 1, 3])


def test_tensors_outrank_descriptions(tmp_path):
    pack = packs.sliced_with_hot()
    pack.config["hybrid_tr3_tail"] |= {"bits": 2, "tp": 2, "codebook": "MUL1 ", "new_field": []}
    bitmap = {"0": {"keep_nvfp4": [1], "tail_tr3": [0, 2, 3], "k": [4] * 4}, "counts": {"3": 3}}
    assert error(pack, pack.write(tmp_path, tier_bitmap=bitmap)) < LIMITS["cpu"]
    assert open_checkpoint(tmp_path).layout.other_quantization is None


def test_the_bitmap_chooses_between_two_copies_of_an_expert(tmp_path):
    pack = packs.sliced_with_hot()
    pack.add_hot(0, "modelopt")
    pack.add_tail(2, "mcg/3", [128] * 4)
    assert error(pack, pack.write(tmp_path, tier_bitmap={"0": {"keep_nvfp4": [0]}})) < LIMITS["cpu"]


def test_a_file_that_the_index_omits_is_read_unless_it_is_a_stale_copy(tmp_path):
    pack = packs.experts_only()
    omitted = {name: pack.tensors.pop(name) for name in list(pack.tensors) if ".3." in name}
    pack.write(tmp_path)
    stale = {f"{pack.experts}.0.up_proj.{s}": torch.ones(512).half() for s in ("svh", "mul1")}
    save_file(omitted | stale, tmp_path / "extra.safetensors")
    assert error(pack, tmp_path) < LIMITS["cpu"]


def test_dummy_experts_follow_the_descriptions(tmp_path):
    bitmap = {"0": {"keep_nvfp4": ["2"], "k": [3, 4, None, 3]}}
    packs.sliced_with_hot().write(tmp_path, tier_bitmap=bitmap)
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    layer = DummyLayers(open_checkpoint(tmp_path, weights=False)).layer(0, WHOLE, "cpu")
    found = {group.ids: (str(group.gate.encoding), group.slices) for group in layer.groups}
    assert found == {(2,): ("nvfp4", 1), (0, 3): ("K3-mcg", 4), (1,): ("K4-mcg", 4)}
    stock = open_checkpoint(GOLDEN / "packs/qwen3-mixed", weights=False)
    assert set(map(str, stock.encodings)) == {"K3-mul1"}


def test_a_dense_trellis_is_decoded_in_parts_and_trimmed(tmp_path, monkeypatch):
    monkeypatch.setattr("sglang_laguna.formats.linear._WEIGHTS_AT_ONCE", 256 * HIDDEN)
    pack = packs.experts_only(vocab_size=600, head_dim=16)
    head = pack.trellis("lm_head", "mul1/6", 640, HIDDEN)
    out = pack.trellis(name := "model.layers.0.self_attn.o_proj", "mcg/4", HIDDEN, 256)
    assert_decodes(pack, tmp_path, {"lm_head": head[:600], name: out[:, :192]})


def test_mimos_padded_value_heads_and_folded_scale_are_undone(tmp_path, refused):
    sizes = {"head_dim": 192, "v_head_dim": 128, "attention_value_scale": 0.5}
    sizes |= {"num_key_value_heads": 2, "swa_num_key_value_heads": 4, "hybrid_layer_pattern": [0]}
    pack, expected = packs.experts_only(model_type="mimo_v2", **sizes), {}
    for layer, heads in [("model.layers.0.self_attn", 2), ("model.mtp.layers.0.self_attn", 4)]:
        values = pack.trellis(f"{layer}.v_proj", "mul1/4", heads * 192, HIDDEN)
        expected[f"{layer}.v_proj"] = torch.cat([head[:128] for head in values.chunk(heads)])
        expected[f"{layer}.o_proj"] = 2 * pack.trellis(f"{layer}.o_proj", "mul1/4", HIDDEN, 1536)
    assert_decodes(pack, tmp_path, expected)
    pack.config["hybrid_layer_pattern"] = ["1"]
    with refused("v_proj.trellis does not have config.json's 4 heads"):
        open_checkpoint(pack.write(tmp_path))


def test_deepseeks_vision_tower_is_joined_and_trimmed(tmp_path):
    tower = {"patch_size": 14, "intermediate_size": 192}
    pack = packs.Pack(128, quantization_config=packs.EXL3, model_type="deepseek_v41")
    pack.config["vision_config"] = tower
    pack.experts, pack.projections = "layers.0.ffn.experts", ("w1", "w3", "w2")
    for expert in range(EXPERTS):
        pack.add_tail(expert, "mul1/3")
    mlp, patches = "vision.blocks.0.mlp", "vision.patch_embed.proj"
    halves = [pack.trellis(f"{mlp}.{it}_proj", "mul1/4", 256, 128)[:192] for it in ("gate", "up")]
    embedding = pack.trellis(patches, "mul1/4", 128, 640)[:, :588]
    assert_decodes(pack, tmp_path, {f"{mlp}.w1": torch.cat(halves), patches: embedding})


@pytest.mark.parametrize("device", DEVICES)
def test_decoding_ignores_the_servers_tf32(device, request, monkeypatch, tmp_path):
    def watched_rotate(x):  # most CPUs ignore the setting, so their numbers would not tell
        precisions.add(torch.get_float32_matmul_precision())
        return rotate(x)

    pack, precisions = packs.experts_only(vocab_size=256), set()
    head = pack.trellis("lm_head", "mul1/6", 256, HIDDEN)
    monkeypatch.setattr("sglang_laguna.formats.exl3.rotate", watched_rotate)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert_decodes(pack, tmp_path, {"lm_head": head}, device)
    assert precisions == {"highest"} and torch.get_float32_matmul_precision() == "high"


def assert_decodes(pack, folder, expected, device="cpu"):
    dense = open_checkpoint(pack.write(folder)).layout.dense
    decoded = {module: it.decode(device, torch.float32).cpu() for module, it in dense.items()}
    torch.testing.assert_close(decoded, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_inspect_tells_the_rates_and_what_decoding_adds(run_command, tmp_path, monkeypatch):
    folder = GOLDEN / "packs/qwen3-mixed"
    assert (
        "9 stay packed, in 0.000 GiB: 8 K4-mul1, 1 K6-mul1" in run_command(inspect, folder).stdout
    )
    monkeypatch.setenv("LAGUNA_HYBRID_LINEARS", "decoded")
    report = json.loads(run_command(inspect, folder, "--json").stdout)
    assert [layer["encodings"] for layer in report["layers"]] == [
        {"K2.5-mul1": 16, "K3.5-mul1": 8},
        {"K2-mul1": 16, "K5-mul1": 8},
    ]
    # In each of two layers, four attention matrices at 4 bits; the head at 6, padded from 500.
    decoded = 2 * 256 * (2 * 768 + 500)
    stored = 256 * (2 * 768 * 4 + 512 * 6) // 8 + 2 * (2 * (4 * 256 + 768) + 256 + 512)
    assert (report["decoded_matrices"], report["decoding_adds_bytes"]) == (9, decoded - stored)
    laguna = shutil.copytree(GOLDEN / "packs/laguna-mul1", tmp_path / "laguna")
    text = run_command(inspect, laguna, "--plot", tmp_path / "plot.svg").stdout
    assert "stored divided by 128 in layers 1, 2" in text and "24 K3-mul1" in text


def test_mtp_layers_may_have_fewer_experts_than_the_model(tmp_path):
    """As DeepSeek-V4.1's do."""
    pack = packs.Pack(
        256,
        model_type="deepseek_v41",
        hybrid_tr3_tail={"format": "exl3-trellis"},
        dspark_n_routed_experts=2,
    )
    pack.projections, pack.experts = ("w1", "w3", "w2"), "mtp.0.ffn.experts"
    for expert in range(2):
        pack.add_hot(expert, "mxfp4-deepseek")
    pack.experts = "layers.0.ffn.experts"
    pack.add_hot(0, "mxfp4-deepseek")
    for expert in range(1, EXPERTS):
        pack.add_tail(expert, "mcg/3")
    assert error(pack, pack.write(tmp_path), tp=2) < LIMITS["cpu"]
    draft = open_checkpoint(tmp_path).read_layer(1, Placement(ep_rank=1, ep_size=2))
    assert (draft.num_experts, draft.hot[0].ids, draft.tail) == (1, (0,), ())
