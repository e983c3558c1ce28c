"""`--enable-eplb`, with experts of two sizes."""

import random
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.check import ask
from sglang_laguna.testing.network import free_port
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.backend.in_process import bind_cpu_ranks, load_model, publish, resolve, run_two_ranks
from tests.backend.test_parallel import serve_two_ranks

EPLB = "--ep-size 2 --enable-eplb --ep-num-redundant-experts 4"
# Some placements leave a rank without a hot expert in layer 1, or without a tail one in layer 2.
MIXED = replace(MODEL, custom={1: (1, 3), 2: (MODEL.num_experts - 1, 3)})
RECORDER = "sglang.srt.eplb.eplb_manager.get_global_expert_distribution_recorder"


@pytest.fixture
def blocks(checkpoint):
    """A folder, some inputs, and what transformers' sparse blocks make of them."""
    folder, reference = checkpoint(MIXED)
    x = torch.randn(48, MIXED.hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad():
        found = [layer.mlp(x.float()[None])[0] for layer in reference.model.model.layers[1:]]
    return folder, x.tolist(), torch.stack(found).tolist()


@pytest.mark.in_sglang
def test_two_ranks_rebalance_and_keep_their_answers(blocks):
    bind_cpu_ranks()
    port = free_port()
    run_two_ranks(lambda rank: rebalance_as_rank(*blocks, rank, port))


def rebalance_as_rank(folder, x, expected, rank, port):
    from sglang.srt.eplb.expert_location import (
        ExpertLocationMetadata,
        get_global_expert_location_metadata,
    )

    device = torch.get_device_module()
    device.is_current_stream_capturing = device.empty_cache = lambda: False
    device.synchronize = lambda: None
    server_args = resolve(folder, f"--tp-size 2 {EPLB}")
    publish(server_args, rank)
    runner = load_model(server_args, port)
    x, rng = torch.tensor(x).bfloat16(), torch.Generator().manual_seed(0)

    @torch.no_grad()
    def rebalance():
        counts = torch.rand(1, MIXED.spec.num_layers, MIXED.num_experts, generator=rng) ** 8 * 1000
        record = {"logical_count": counts.int(), "average_utilization_rate_over_window": None}
        with mock.patch(RECORDER) as recorder:
            recorder().dump_record.return_value = record
            list(runner.eplb_manager.rebalance())
        for layer, wanted in zip(
            runner.model.model.layers[1:], torch.tensor(expected), strict=True
        ):
            torch.distributed.all_reduce(found := layer.mlp(x.clone()).float())
            errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
            assert errors.quantile(0.8) < 0.02
        return str(get_global_expert_location_metadata().physical_to_logical_map_cpu.tolist())

    placements = [rebalance() for _ in range(4)]
    assert len(set(placements)) == 4

    plan = ExpertLocationMetadata.init_by_eplb

    def without_an_expert(*given):
        found = plan(*given)
        found.physical_to_logical_map_cpu[2].clamp_(min=1)
        return found

    with mock.patch.object(ExpertLocationMetadata, "init_by_eplb", without_an_expert):
        assert rebalance() == placements[-1]


@pytest.mark.in_sglang
def test_experts_that_are_also_cut_by_tp_are_refused(folder):
    with pytest.raises(LagunaError, match="make --ep-size equal --tp-size"):
        resolve(folder, f"--tp-size 4 {EPLB}")


@pytest.mark.server
@pytest.mark.thorough
def test_a_server_rebalances_under_load(checkpoint, serve, probe, device):
    folder, reference = checkpoint(MIXED)
    often = "--eplb-rebalance-num-iterations 10 --eplb-rebalance-layers-per-chunk 1"
    arguments, env = f"{EPLB} {often} --disable-radix-cache".split(), {"LAGUNA_PROBE_RECORDER": "1"}
    server = serve_two_ranks(serve, folder, device, *arguments, path=[probe], env=env)[0]
    start, rng, errors = len(server.output()), random.Random(0), []
    for _ in range(3):
        prompts = [rng.choices(range(10, 250), k=size) for size in (5, 20, 40, 60)]
        errors.append(reference.median_error(ask(server, prompts)))
    moved = re.findall(r"laguna_hybrid: ([1-9]\d*) slots", server.output()[start:])
    print(f"SERVED while rebalancing: {errors}, slots moved: {moved}")
    assert max(errors) < LOGPROB_LIMIT
    assert len(moved) >= 8
