"""`--cpu-offload-gb`. The models are small, so the tests shrink its unit."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.moe import fused_moe
from sglang_laguna.testing.check import PROMPTS, Reference, ask
from sglang_laguna.testing.network import HOST, free_port
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from sglang_laguna.testing.writers import write_hybrid
from sglang_laguna.units import GIB, MIB
from tests.backend.in_process import resolve, start_worker
from tests.backend.test_parallel import LIMITS, ask_both, serve_two_ranks, start_workers, summaries
from tests.models import twins
from tests.models.stand_ins import load_draft, worker
from tests.models.test_servers import ARGUMENTS, MTP
from tests.models.writers import write_family

UNIT = 1 << 16
DEEP = replace(MODEL, sparse_layers=4)
TAIL_BYTES, HOT_BYTES = (int(3 * DEEP.hidden * DEEP.width * bits) // 8 for bits in (3, 4.5))
HOT = len(DEEP.tier_map().layers[1].hot)
LAYER_BYTES = HOT * HOT_BYTES + (DEEP.num_experts - HOT) * TAIL_BYTES
MOST = 2 * LAYER_BYTES // UNIT
COUNTERS = ("expert_hits", "expert_misses", "fetched_bytes")


def shrink_unit():
    mock.patch("sglang_laguna.backend.offload_limits.UNIT", UNIT).start()


def quant_methods(runner):
    methods = (getattr(module, "quant_method", None) for module in runner.model.modules())
    return [method for method in methods if hasattr(method, "quant_info")]


def compute(method, rows):
    """What a layer gives for random routes, and what it would if it had never moved."""
    layer = method.quant_info.layer
    batch = torch.randn(rows, layer.hidden), torch.rand(rows, 2)
    batch += (torch.rand(rows, layer.num_experts).topk(2).indices,)
    fixed = prepare_layer(
        method.source.checkpoint.read_layer(method.index, method.placement), "cpu"
    )
    return method.quant_info.compute(*batch, layer), fused_moe(*batch, fixed)


@pytest.fixture
def deep(tmp_path):
    write_hybrid(DEEP, tmp_path / "deep")
    return tmp_path / "deep"


@pytest.mark.in_sglang
def test_a_refusal_names_the_most_that_would_do(deep):
    def most(arguments, cause):
        with pytest.raises(LagunaError, match=cause) as refusal:
            resolve(deep, f"--cpu-offload-gb {arguments}")
        value = int(re.search(r"use --cpu-offload-gb (\d+) or less", str(refusal.value))[1])
        rest = arguments.partition(" ")[2]
        resolve(deep, f"--cpu-offload-gb {value} {rest}")
        with pytest.raises(LagunaError, match=cause):
            resolve(deep, f"--cpu-offload-gb {value + 1} {rest}")
        return value

    with pytest.raises(LagunaError, match=r"too small a cache .* remove --cpu-offload-gb"):
        resolve(deep, "--cpu-offload-gb 1")
    shrink_unit()
    assert most("1000", "too small a cache for one step") == MOST
    assert most("1000 --tp-size 2", "too small a cache for one step") == MOST // 2
    # With four layers, the staging buffers take half of what leaves the card.
    free = 3 * GIB + 2 * LAYER_BYTES + 40 * UNIT
    with mock.patch("sglang_laguna.backend.compat.free_host_bytes", return_value=free):
        assert 17 <= most("30", r"needs \S+ GiB of host memory .* 40.0 GiB are free") <= 20
    os.environ["LAGUNA_HYBRID_HOST_GIB"] = str(20 * UNIT / GIB)
    assert 7 <= most("30", "LAGUNA_HYBRID_HOST_GIB allows 20.0") <= 10


@pytest.mark.in_sglang
def test_bad_values_and_shared_memory_are_refused(deep):
    with pytest.raises(LagunaError, match="is -1, but must be 0 or more"):
        resolve(deep, "--cpu-offload-gb -1")
    with (
        mock.patch("sglang_laguna.backend.launch._cards", return_value=[0]),
        mock.patch("torch.cuda.get_device_properties", lambda _: SimpleNamespace(is_integrated=1)),
        pytest.raises(LagunaError, match="share one memory"),
    ):
        resolve(deep, "--cpu-offload-gb 1")
    for value in ("lots", "0", "nan"):
        os.environ["LAGUNA_HYBRID_HOST_GIB"] = value
        with pytest.raises(LagunaError, match="HOST_GIB must be a number of GiB"):
            resolve(deep, "--cpu-offload-gb 1")


@pytest.mark.in_sglang
def test_a_worker_starts_on_a_records_busiest_and_reports_its_cache(deep):
    from prometheus_client import REGISTRY
    from sglang.srt.runtime_context import get_exec

    shrink_unit()
    rng, layers = torch.Generator().manual_seed(0), range(DEEP.spec.num_layers)
    counts = torch.stack([torch.randperm(DEEP.num_experts, generator=rng) for _ in layers])
    torch.save({"logical_count": counts[None]}, deep / "record.pt")
    flags = f"--cpu-offload-gb 16 --init-expert-location {deep}/record.pt --enable-metrics"
    methods = quant_methods(start_worker(deep, flags))
    cache = methods[0].source.residence.cache
    assert get_exec().offload.cpu_offload_gb == 0  # or SGLang would offload other weights
    for method in methods:
        uses = counts[method.index, list(method.placement.slots)]
        is_here = cache.states[method.index].places.bool()
        assert uses[is_here].min() > uses[~is_here].max()
    for rows in (1, 3, 128, 2):
        assert all(torch.equal(*compute(method, rows)) for method in methods)

    def samples():
        found = (sample for metric in REGISTRY.collect() for sample in metric.samples)
        return {it.name.removeprefix("sglang:laguna_hybrid_"): it for it in found}

    time.sleep(2)
    assert tuple(samples()[f"{name}_total"].value for name in COUNTERS) == cache.totals
    assert min(cache.totals) > 0
    fields = samples()["info"].labels
    names = "weights", "expert_cache", "host_weights"
    card, cached, host = (float(fields[name].removesuffix("MiB")) * MIB for name in names)
    assert host == pytest.approx(4 * LAYER_BYTES, abs=0.05 * MIB)
    assert cached == pytest.approx(host - 16 * UNIT, abs=0.2 * MIB)
    vectors = methods[0].source.checkpoint.expert_bytes() - 4 * LAYER_BYTES
    assert card == pytest.approx(cached + vectors, abs=0.1 * MIB)


@pytest.fixture
def with_mtp(tmp_path):
    return write_family("glm4_moe", "stock", tmp_path, mtp=True, num_hidden_layers=5)[:2]


@pytest.mark.in_sglang
def test_mtp_layers_stay_on_the_card(with_mtp):
    shrink_unit()
    with worker(with_mtp[0], "cpu", "--cpu-offload-gb 8") as runner:
        target, draft = quant_methods(runner), quant_methods(load_draft(runner))
    assert [it.source.residence.host_bytes > 0 for it in (*target, *draft)] == [True] * 4 + [False]
    assert all(torch.equal(*compute(method, 2)) for method in (*target, *draft))


@pytest.fixture
def small_unit(probe):
    return {"path": [probe], "env": {"LAGUNA_PROBE_OFFLOAD_UNIT": str(UNIT)}}


def counters(server):
    time.sleep(2)
    text = server.request("GET", "/metrics").text
    patterns = (rf"^sglang:laguna_hybrid_{name}_total\{{.*\}} (\S+)$" for name in COUNTERS)
    return [sum(map(float, re.findall(pattern, text, re.M))) for pattern in patterns]


@pytest.mark.server
@pytest.mark.thorough
@pytest.mark.parametrize("ep_size", [1, 2])
def test_two_ranks_match_transformers(checkpoint, serve, small_unit, device, ep_size):
    folder, reference = checkpoint(DEEP)
    arguments = "--ep-size", ep_size, "--cpu-offload-gb", 8, "--enable-metrics"
    servers = serve_two_ranks(serve, folder, device, *arguments, **small_unit)
    error, counted = reference.median_error(ask(servers[0])), counters(servers[0])
    print(f"SERVED offloaded: {error:.4f}", counted, summaries(*servers))
    assert error < LOGPROB_LIMIT
    assert min(counted) > 0


@pytest.mark.server
@pytest.mark.gpu
def test_deterministic_answers_have_the_same_bits(checkpoint, serve, small_unit):
    folder, reference = checkpoint(DEEP)
    arguments = folder, "cuda", "--enable-deterministic-inference", "--disable-radix-cache"
    arguments += ("--enable-metrics", "--disable-prefill-cuda-graph", "--cpu-offload-gb")
    servers = [serve(*arguments, it, **small_unit) for it in (0, MOST, MOST * 3 // 4)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda server: server.wait_for(), servers))
        short = list(pool.map(ask, servers))
        assert reference.median_error(short[0]) < LOGPROB_LIMIT
        assert short[0] == short[1] == short[2]
        print("SERVED the same bits in a batch", summaries(*servers), flush=True)
        # The penalty keeps the tokens, and so the routes, from repeating.
        varied = {"temperature": 0, "frequency_penalty": 2, "ignore_eos": True}
        varied |= {"max_new_tokens": 2000}
        long = list(pool.map(partial(ask, prompts=PROMPTS[:1], sampling_params=varied), servers))
    assert long[0] == long[1] == long[2]
    print("SERVED the same bits over 2000 steps", list(map(counters, servers)))
    assert all(counters(server)[1] > 2000 * DEEP.sparse_layers for server in servers[1:])


@pytest.mark.server
@pytest.mark.gpu
def test_prefill_and_decode_workers_match_transformers(checkpoint, serve, small_unit):
    (folder, reference), port = checkpoint(DEEP), free_port()
    small_unit["env"]["MC_TCP_BIND_ADDRESS"] = HOST
    arguments = *LIMITS, "--cpu-offload-gb", 16, "--enable-metrics"
    workers = start_workers(serve, folder, "cuda", port, *arguments, **small_unit)
    error, counted = reference.median_error(ask_both(workers, port)), [*map(counters, workers)]
    print(f"SERVED offloaded by two workers: {error:.4f}", counted)
    assert error < LOGPROB_LIMIT
    assert all(fetched > 0 for *_, fetched in counted)


@pytest.mark.server
@pytest.mark.gpu
def test_a_server_with_mtp_matches_transformers(with_mtp, serve, small_unit):
    pytest.importorskip("flash_mla", reason="EAGLE imports it whatever the attention backend")
    pack, twin = with_mtp
    arguments = *ARGUMENTS, *MTP, "--cpu-offload-gb", 16, "--enable-metrics"
    server = serve(pack, "cuda", *arguments, **small_unit)
    server.wait_for()
    error, counted = Reference(twins.load(twin)).median_error(ask(server)), counters(server)
    print(f"SERVED offloaded with MTP: {error:.4f}", counted)
    assert error < LOGPROB_LIMIT
    assert min(counted) > 0
