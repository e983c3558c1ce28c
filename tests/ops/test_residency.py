"""Experts without a fixed address give the bits of those with one."""

import random
from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import inf

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.ops import cuda, jit
from sglang_laguna.ops.layer import pack_layer, prepare_layer
from sglang_laguna.ops.moe import fused_moe
from sglang_laguna.ops.options import PLAIN, MoeOptions, Padding
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.residency import cache as caching
from sglang_laguna.ops.residency.cache import ExpertCache
from sglang_laguna.ops.residency.movable import MovableLayer, movable_layer, pack_movable
from sglang_laguna.ops.residency.plan import most_freed_bytes, plan_residency
from sglang_laguna.ops.residency.reference import reference_fetch
from sglang_laguna.ops.residency.rows import ExpertRows
from sglang_laguna.ops.workspace import Workspace
from tests.ops.cases import assert_close, layer_with, random_batch
from tests.ops.emulator.build import build_for_host

EXACT = MoeOptions(deterministic=True)
CPU = torch.device("cpu")
EXPERTS, LAYERS, DECAY_SHIFT = 12, 5, 3
STREAMED_BATCH = 8  # with more routes than experts, a batch does not run in two launches


def mixed_layer(seed, hidden=128):
    """Both tiers, and three sizes. Experts 9 and 10 lie in two groups, and 11 in none."""
    layer = layer_with(
        ((0, 4, 8), "nvfp4", 256),
        ((1, 2, 5, 6, 7, 3), "K3-mcg", 256, 2),
        ((9, 10), "K4-mul1 K2.5-mul1 K3-mcg", 128),
        ((10, 9), "K4-mul1", 128),
        hidden=hidden,
        seed=seed,
    )
    return replace(layer, num_experts=EXPERTS)


def linear_layer(seed, hidden=128):
    """A library of linear codebooks alone streams its weights in bulk copies."""
    cuda._expected.clear()
    groups = (range(9), "K3-pair", 256), (range(9, EXPERTS), "K4-mul1", 256)
    return layer_with(*groups, hidden=hidden, seed=seed)


def published_layer(seed, hidden=128):
    """Without linear codebooks, gate and up plan a few routes themselves, and so start sooner."""
    groups = (range(3), "nvfp4", 256), (range(3, EXPERTS), "K3-mcg", 256, 2)
    return layer_with(*groups, hidden=hidden, seed=seed)


@pytest.fixture
def emulated_library(emulator_folder, monkeypatch):
    target = jit.lone_target(jit.HOPPER, "offload")
    sources = [source for source in target.sources if source.stem != "pinned"]
    library = build_for_host(target, emulator_folder, sources)
    monkeypatch.setattr(caching, "lone_library", lambda *_: library)


@dataclass
class Place:
    device: torch.device
    is_packed: bool

    def fixed(self, weights):
        return (pack_layer if self.is_packed else prepare_layer)(weights, self.device)

    def movable(self, weights, scratch=None):
        return (pack_movable if self.is_packed else movable_layer)(weights, self.device, scratch)

    def batch(self, *arguments, **options):
        return [tensor.to(self.device) for tensor in random_batch(*arguments, **options)]

    def offloaded(self, layers, share, host_bytes=inf):
        """Frees that `share` of the most. Returns the cache, and a function for each layer."""
        movables = [self.movable(it, torch.empty(it.nbytes, dtype=torch.uint8)) for it in layers]
        sizes = {index: it.sizes for index, it in enumerate(movables)}
        plan = plan_residency(sizes, int(share * most_freed_bytes(sizes)), host_bytes)
        cache = ExpertCache(plan, self.device, DECAY_SHIFT)
        runs = [(cache.add(index, it), it.layer) for index, it in enumerate(movables)]
        return cache, [lambda *batch, it=it, **kw: it[0](*batch, it[1], **kw) for it in runs]


@pytest.fixture
def kernels(scheduled_path, request):
    if scheduled_path.device == CPU:
        request.getfixturevalue("emulated_library")
    return Place(scheduled_path.device, is_packed=True)


def check_steps(place, share, host_bytes, batches, count=LAYERS):
    layers = [mixed_layer(seed) for seed in range(count)]
    fixed = list(map(place.fixed, layers))
    cache, runs = place.offloaded(layers, share, host_bytes)
    for step, rows in enumerate(batches):
        batch = place.batch(layers[0], rows, seed=step)
        for run, layer in zip(runs, fixed, strict=True):
            assert torch.equal(run(*batch, options=EXACT), fused_moe(*batch, layer, None, EXACT))
    assert cache.totals.misses > 0
    return cache


@pytest.mark.parametrize(("share", "host_bytes"), [(1, inf), (0.5, inf), (0.5, 0)])
def test_the_reference_reads_offloaded_experts(share, host_bytes):
    cache = check_steps(Place(CPU, is_packed=False), share, host_bytes, [1, 2, 96, 0, 1], 3)
    assert (cache.totals.hits > 0) == (share < 1)


def test_the_kernels_read_offloaded_experts(kernels, monkeypatch):
    monkeypatch.setattr(caching, "_STREAMED_ROWS", 0.5)
    cache = check_steps(kernels, 0.7, inf, [2, 3, 2], 3)
    plan = cache.residency.layers[0]
    assert {it for it in plan.absent if cache.states[0].places[it]}, "nothing was evicted"


@pytest.mark.parametrize("draw", [linear_layer, published_layer])
def test_streaming_reads_offloaded_experts(kernels, draw):
    layers = [draw(seed) for seed in range(3)]
    cache, runs = kernels.offloaded(layers, 1)
    batch = kernels.batch(layers[0], STREAMED_BATCH)
    for run, weights in zip(runs, layers, strict=True):
        assert_close(run(*batch), reference_moe(*(it.cpu() for it in batch), weights).double())
    assert cache.totals.misses > 0


def bare_layer(sizes, place, rng):
    """Random bytes for experts, each with two offsets."""
    contents = [[torch.randint(256, (size,), generator=rng).byte()] for size in sizes]
    entries = torch.arange(len(sizes), dtype=torch.int32)[:, None] * 2 + torch.tensor([0, 2]).int()
    offsets = torch.tensor([0, 16]).repeat(len(sizes))
    layer, device = place.fixed(layer_with(((0,), "nvfp4", 128))), place.device
    return MovableLayer(layer, contents, entries.to(device), offsets.to(device)), contents


def read(memories, address, size):
    """`memories` are copies, by the addresses of their originals."""
    (start,) = (at for at, it in memories.items() if 0 <= address - at <= len(it) - size)
    return memories[start][address - start :][:size]


@pytest.mark.parametrize(("experts", "host_share"), [(40, 1), (300, 0.75)])
def test_the_kernel_follows_the_policy(kernels, experts, host_share):
    rng, draw = torch.Generator().manual_seed(0), random.Random(0)
    sizes = [draw.choice([0, 512, 512, 1024, 1536]) for _ in range(experts - 2)] + [600_064] * 2
    total = 4 * sum(sizes)
    plan = plan_residency(dict.fromkeys(range(4), sizes), total // 4, total * host_share)
    sides = []
    for place in (kernels, Place(CPU, is_packed=False)):
        cache = ExpertCache(plan, place.device, DECAY_SHIFT)
        for index in range(4):
            layer, contents = bare_layer(sizes, place, rng.manual_seed(index))
            cache.add(index, layer)
        sides.append(cache)
    ours, oracle = (cache.states[3] for cache in sides)
    memories = [*sides[0]._layers[3].memory, sides[0]._staging]
    homes = ours.homes.tolist()
    evictions = 0
    for step in range(60):
        # The popular experts drift, and some ids are of no expert.
        ids = (torch.randn(draw.choice([1, 2, 9]), 4, generator=rng) * 6 + step).long()
        ids = ids % (experts + 2) - 1
        ids = None if step % 11 == 10 else ids.int() if step % 2 else ids
        live = torch.tensor([3], dtype=torch.int32) if step % 5 == 4 and step % 11 != 10 else None
        before, learns = oracle.places.bool(), step % 7 != 6
        given = (None if it is None else it.to(kernels.device) for it in (ids, live))
        sides[0]._fetches[3](*given, learns)
        reference_fetch(oracle, ids, live, learns)
        evictions += int((before & ~oracle.places.bool()).sum())

        assert torch.equal(ours.places.bool().cpu(), oracle.places.bool())
        assert torch.equal(ours.scores.cpu(), oracle.scores)
        assert sides[0].totals == sides[1].totals
        addresses = ours.addresses.tolist()
        assert ours.offsets.tolist() == [address + it for address in addresses for it in (0, 16)]
        wanted = range(experts) if ids is None else ids.flatten()[: live and 3].tolist()
        copies = {it.data_ptr(): it.flatten().cpu() for it in memories}
        for expert in (it for it in range(experts) if sizes[it]):
            if expert in wanted:
                assert addresses[expert] != homes[expert]
            if expert in wanted or step % 20 == 0:
                found = read(copies, addresses[expert], sizes[expert])
                assert torch.equal(found, contents[expert][0])
    assert evictions > 20


def test_a_long_prefill_leaves_the_cache_as_it_was():
    place, layers = Place(CPU, is_packed=False), [mixed_layer(seed) for seed in range(3)]
    cache, runs = place.offloaded(layers, 0.5)

    def snapshot():
        return [(it.places.tolist(), it.scores.tolist()) for it in cache.states.values()]

    before = snapshot()
    for rows, scope in ((96, nullcontext()), (2, cache.frozen())):
        with scope:
            for run in runs:
                run(*place.batch(layers[0], rows))
        assert snapshot() == before
        assert cache.totals == (0, 0, cache.residency.absent_bytes)


def test_a_pass_that_stops_early_leaves_no_stale_layer():
    place, layers = Place(CPU, is_packed=False), [mixed_layer(seed) for seed in range(4)]
    _, runs = place.offloaded(layers, 1)
    batch = place.batch(layers[0], 2)
    runs[0](*place.batch(layers[0], 96))
    for index in (3, 1):  # they share a staging buffer
        assert torch.equal(runs[index](*batch), fused_moe(*batch, place.fixed(layers[index])))


def test_experts_of_other_sizes_than_planned_are_refused():
    experts = movable_layer(mixed_layer(0), CPU)
    plan = plan_residency({index: [1024] * EXPERTS for index in range(4)}, 1024, inf)
    with pytest.raises(LagunaError, match="other sizes than were planned"):
        ExpertCache(plan, CPU, DECAY_SHIFT).add(0, experts)


def check_rows(place):
    weights = mixed_layer(0)
    experts, fixed = place.movable(weights), place.fixed(weights)
    before, after = [0, 9, 3, 3, 5, 4], [5, 5, 9, 0, 3, 9]
    rows = ExpertRows(experts, before)
    x, topk_weights, _ = place.batch(weights, 4)
    ids = torch.tensor([[0, 1], [2, -1], [3, 4], [5, 2]], device=place.device)
    for held in (before, after):
        rows.rows.copy_(rows.rows[[before.index(expert) for expert in held]])
        rows.hold(held)
        logical = torch.tensor([*held, -1], device=place.device)[ids]
        out = rows.fused_moe(x, topk_weights, ids, experts.layer, None, EXACT)
        assert torch.equal(out, fused_moe(x, topk_weights, logical, fixed, None, EXACT))


def test_the_reference_reads_experts_that_change_rows():
    check_rows(Place(CPU, is_packed=False))


def test_the_kernels_read_experts_that_change_rows(kernels):
    check_rows(kernels)


def test_padding_is_neither_fetched_nor_looked_up(kernels):
    layers = [mixed_layer(seed) for seed in range(3)]
    cache, runs = kernels.offloaded(layers, 1)
    experts = kernels.movable(layers[0])
    rows = ExpertRows(experts, range(EXPERTS - 1))
    x, topk_weights, _ = kernels.batch(layers[0], 4, top_k=1)
    ids = torch.tensor([[9], [4], [1 << 30], [5]], dtype=torch.int32, device=kernels.device)
    padding = Padding(ids.new_tensor([2]), 2)
    expected = reference_moe(x[:2].cpu(), topk_weights[:2].cpu(), ids[:2].cpu(), layers[0]).double()
    assert_close(runs[0](x, topk_weights, ids, padding=padding)[:2], expected)
    assert cache.states[0].totals.tolist()[:2] == [0, 2]
    assert_close(rows.fused_moe(x, topk_weights, ids, experts.layer, padding=padding)[:2], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("scheduled_path", ["gpu"], indirect=True)
@pytest.mark.parametrize("share", [1, 0.8])
@pytest.mark.parametrize(
    ("draw", "rows", "options"),
    [
        pytest.param(mixed_layer, 2, EXACT, id="deterministic"),
        pytest.param(mixed_layer, 2, PLAIN, id="two launches"),
        pytest.param(mixed_layer, STREAMED_BATCH, PLAIN, id="streaming"),
        pytest.param(linear_layer, STREAMED_BATCH, PLAIN, id="bulk copies"),
        pytest.param(published_layer, STREAMED_BATCH, PLAIN, id="own plan"),
    ],
)
def test_thousands_of_steps_in_a_graph_with_prefills_between(kernels, share, draw, rows, options):
    """Nothing waits for the card between the steps, and nothing runs between the layers."""
    place, layers = kernels, [draw(seed, hidden=2048) for seed in range(LAYERS)]
    fixed = list(map(place.fixed, layers))
    cache, runs = place.offloaded(layers, share)
    given = {"workspace": Workspace(fixed, 2048, 2), "options": options}
    worst = torch.zeros((), device=place.device)

    def step(batch):
        found = torch.stack([run(*batch, **given) for run in runs])
        expected = torch.stack([fused_moe(*batch, layer, **given) for layer in fixed])
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
        worst.copy_(worst.maximum(errors.max()))

    batch, *prefills = (place.batch(layers[0], count) for count in (rows, 128, 2048))
    routes = torch.rand(4000, rows, EXPERTS, device=place.device).topk(2).indices.int()
    step(batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(batch)
    for count, ids in enumerate(routes):
        batch[2].copy_(ids)
        graph.replay()
        if count % 100 == 0:
            step(prefills[count // 100 % 2])
    # Outside deterministic mode the order of the sums varies.
    assert float(worst) <= (0 if options.deterministic else 2e-3)
    assert cache.totals.misses > 2 * len(routes) * LAYERS


@pytest.mark.gpu
def test_loading_holds_no_more_on_the_card_than_it_keeps():
    device, size = torch.device("cuda", torch.cuda.current_device()), 3 * 256 * 256 * 3 // 8
    weights = layer_with((range(512), "K3-mcg", 256), hidden=256)
    plan = plan_residency(dict.fromkeys(range(4), [size] * 512), 256 * size, inf)
    cache, before = ExpertCache(plan, device, DECAY_SHIFT), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for index in range(4):
        cache.add(index, movable_layer(weights, device))
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    vectors = 4 * (weights.nbytes - 512 * size)
    assert torch.cuda.memory_allocated() - before == pytest.approx(
        plan.card_bytes + vectors, rel=0.04
    )
