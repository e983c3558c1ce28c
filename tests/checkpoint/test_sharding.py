"""The ranks' partial results add up to the whole layer."""

import os
from dataclasses import replace

import pytest
import torch

import sglang_laguna
from sglang_laguna.checkpoint.dummy import DummyLayers
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.layouts.published.tail import tail_path
from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS, MODELOPT
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.moe import fused_moe
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.tolerance import OVERALL_LIMIT
from sglang_laguna.testing.writers import write_hybrid

WIDE = RandomLaguna(hidden=256, width=1024, sparse_layers=1, dense_width=128, head_dim=16)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROW_TOLERANCE = {"cpu": 1e-5, "cuda": OVERALL_LIMIT}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folders = {}

    def write(model, compact=True):
        key = repr((model, compact))
        if key not in folders:
            folders[key] = tmp_path_factory.mktemp("wide")
            write_hybrid(model, folders[key], compact)
        return folders[key]

    return write


def batch(model, rows=19):
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(rows, model.hidden, generator=rng).bfloat16()
    weights, ids = torch.rand(rows, model.num_experts, generator=rng).topk(3)
    assert len(ids.unique()) == model.num_experts
    return x, weights, ids.int()


def sum_over_ranks(model, folder, device, tp=1, ep=1, options=PLAIN):
    checkpoint, (x, weights, ids) = open_checkpoint(folder), batch(model)
    local, total = model.num_experts // ep, 0
    for ep_rank in range(ep):
        routed = torch.where(ids // local == ep_rank, ids % local, -1)
        inputs = [tensor.to(device) for tensor in (x, weights, routed)]
        for tp_rank in range(tp):
            share = checkpoint.read_layer(1, Placement(tp_rank, tp, ep_rank, ep))
            total += fused_moe(*inputs, prepare_layer(share, device), options=options).cpu()
    return total


def worst_row_error(model, out):
    expected = reference_moe(*batch(model), model.layer_weights(1), dtype=torch.float64)
    return ((out - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tp", [1, 2, 3, 4, 6, 8])
@pytest.mark.parametrize(
    ("tier", "flavour"), [("TR3", COMPRESSED_TENSORS), ("TR2", MODELOPT)], ids=["TR3", "TR2"]
)
def test_tp_ranks_add_up(written, tier, flavour, tp, device):
    model = replace(WIDE, tier=tier, flavour=flavour)
    out = sum_over_ranks(model, written(model), device, tp)
    assert worst_row_error(model, out) < ROW_TOLERANCE[device]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("tp", "ep"), [(1, 2), (1, 4), (1, 8), (2, 2), (4, 2)])
def test_ep_ranks_add_up(written, tp, ep, device):
    out = sum_over_ranks(WIDE, written(WIDE), device, tp, ep)
    assert worst_row_error(WIDE, out) < ROW_TOLERANCE[device]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("width", "hot", "bits", "tp"),
    [(768, 2, 4, 3), (768, 2, 4, 6), (384, 3, 2, 3), (256, 0, 3, 2), (256, 8, 3, 2)],
    ids=["share-spans-slices", "third-of-a-slice", "one-slice", "no-hot", "no-tail"],
)
def test_custom_layers_add_up(written, width, hot, bits, tp, device):
    model = replace(WIDE, width=width, custom={1: (hot, bits)})
    out = sum_over_ranks(model, written(model), device, tp)
    assert worst_row_error(model, out) < ROW_TOLERANCE[device]


@pytest.mark.parametrize("device", DEVICES)
def test_both_flavours_and_a_full_base_give_the_same_output(written, device):
    small, options = replace(WIDE, width=256), MoeOptions(deterministic=True)
    folders = [
        written(replace(small, flavour=flavour), compact)
        for flavour in (COMPRESSED_TENSORS, MODELOPT)
        for compact in (True, False)
    ]
    first, *others = (sum_over_ranks(small, folder, device, options=options) for folder in folders)
    assert all(torch.equal(out, first) for out in others)


@pytest.mark.parametrize("device", DEVICES)
def test_public_api_gives_partial_sums_in_the_input_dtype(written, device):
    inputs = [tensor.to(device) for tensor in batch(WIDE)]
    layers = [sglang_laguna.load_layer(written(WIDE), 1, device, rank, 2) for rank in range(2)]
    workspace = sglang_laguna.Workspace(layers, max_rows=32, top_k=3)
    parts = [sglang_laguna.hybrid_moe(*inputs, layer, workspace).cpu() for layer in layers]
    assert {part.dtype for part in parts} == {torch.bfloat16}
    assert worst_row_error(WIDE, parts[0].float() + parts[1].float()) < 5e-3
    assert worst_row_error(WIDE, parts[0].float()) > 0.3


def test_an_ep_rank_may_lack_either_tier(written):
    checkpoint, hot = open_checkpoint(written(WIDE)), WIDE.tier_map().layers[1].hot
    for rank in range(8):
        share = checkpoint.read_layer(1, Placement(ep_rank=rank, ep_size=8))
        held, empty = (share.hot, share.tail) if rank in hot else (share.tail, share.hot)
        assert (share.num_experts, held[0].ids, empty) == (1, (0,), ())


def stored_bytes(weights):
    matrices = [m for tier in weights.groups for m in (tier.gate, tier.up, tier.down)]
    return sum(t.untyped_storage().nbytes() for matrix in matrices for t in matrix.tensors)


@pytest.mark.parametrize("shard", [Placement(), Placement(1, 2), Placement(5, 8)], ids=repr)
def test_a_rank_holds_the_bytes_that_are_reported_and_so_does_a_dummy(written, shard):
    checkpoint = open_checkpoint(written(WIDE))
    real, dummy = checkpoint.read_layer(1, shard), DummyLayers(checkpoint).layer(1, shard, "cpu")
    assert stored_bytes(real) == stored_bytes(dummy) == checkpoint.expert_bytes(shard)
    assert (real.hot[0].ids, real.tail[0].ids) == (dummy.hot[0].ids, dummy.tail[0].ids)


def test_a_tp_rank_reads_only_its_slice(written, monkeypatch):
    checkpoint, read, counts = open_checkpoint(written(WIDE)), os.preadv, []

    def counted(*arguments):
        counts.append(count := read(*arguments))
        return count

    monkeypatch.setattr(os, "preadv", counted)
    (tail,) = (group for group in checkpoint.groups(1, Placement(1, 2)) if not group.is_hot)
    checkpoint.read_group(1, tail)
    whole = sum(path.stat().st_size for path in checkpoint.layout.tail_dir.rglob("*.safetensors"))
    assert 0.49 < sum(counts) / whole < 0.5


def test_an_ep_rank_reads_only_its_experts(folder, model):
    checkpoint, tail = open_checkpoint(folder), sorted(model.tier_map().layers[1].tail)
    for expert in tail[1:]:
        if expert >= 4:
            tail_path(checkpoint.layout.tail_dir, "TR3", 1, expert).unlink()
    share = checkpoint.read_layer(1, Placement(ep_size=2)).tail[0]
    assert share.ids == tuple(expert for expert in tail if expert < 4)


@pytest.mark.parametrize(("width", "tp", "sizes"), [(512, 8, "1, 2, 3, 4"), (192, 3, "1, 2")])
def test_more_ranks_than_runs_are_refused_naming_the_sizes_that_work(refused, width, tp, sizes):
    with refused(f"TP size {tp}", f"the TP sizes that work are {sizes} ("):
        Placement(0, tp).channels(width)


def test_impossible_ranks_are_refused(refused):
    with refused("EP size 3", "8 experts"):
        Placement(ep_size=3).experts(8)
    for arguments in [(2, 2), (-1, 2), (0, 0), (0, 1, 1, 1)]:
        with refused("does not exist"):
            Placement(*arguments)
