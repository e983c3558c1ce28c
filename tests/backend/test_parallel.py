"""Two workers: tensor or expert parallel ranks, or a prefill and a decode worker."""

import ctypes.util
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT
from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, write_json
from sglang_laguna.testing.check import PROMPTS, ask
from sglang_laguna.testing.network import HOST, free_port
from sglang_laguna.testing.server import Process, server_environment
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.backend.in_process import two_cpu_ranks_settings

pytestmark = pytest.mark.server


def summaries(*servers):
    lines = re.findall(r"laguna_hybrid: (tier=.*)", "".join(s.output() for s in servers))
    return [dict(fact.split("=") for fact in line.split()) for line in lines]


def serve_two_ranks(serve, folder, device, *arguments, path=(), env=None):
    arguments, env = (folder, device, "--tp-size", 2, *arguments), env or {}
    if device == "cpu":
        # With more threads, the ranks' idle ones spin on each other's cores.
        env = env | two_cpu_ranks_settings() | {"OMP_NUM_THREADS": "1"}
        servers = [serve(*arguments, path=path, env=env)]
    elif torch.cuda.device_count() > 1:
        servers = [serve(*arguments, path=path, env=env)]
    else:
        # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host.
        arguments += ("--nnodes", 2, "--dist-init-addr", f"{HOST}:20000")

        def start(rank):
            own = ("--node-rank", rank, "--disable-custom-all-reduce")
            posing = {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
            return serve(*arguments, *own, path=path, env=env | posing)

        # Under DP attention, each checks that the ports are free which the first then binds.
        second = start(1)
        second.wait_for("server_args=")
        servers = [start(0), second]
    servers[0].wait_for()
    return servers


def test_tp2_on_a_modelopt_base_whose_index_lists_a_removed_shard(checkpoint, serve, device):
    model = replace(MODEL, flavour=MODELOPT)
    folder, reference = checkpoint(model)
    # As older ModelOpt exports have it: described in hf_quant_config.json alone.
    config = read_json(folder / "config.json")
    del config["quantization_config"]
    write_json(folder / "config.json", config)
    index = read_json(folder / "model.safetensors.index.json")
    removed = model.spec.matrix_name(1, model.tier_map().layers[1].tail[0], "gate")
    index["weight_map"][f"{removed}.weight"] = "removed.safetensors"
    write_json(folder / "model.safetensors.index.json", index)

    servers = serve_two_ranks(serve, folder, device)
    error = reference.median_error(ask(servers[0]))
    print(error, summaries(*servers))
    assert error < LOGPROB_LIMIT
    first, second = summaries(*servers)
    assert first == second


def start_workers(serve, folder, device, bootstrap_port, *arguments, **options):
    transfer = ("--disaggregation-transfer-backend", "mooncake_tcp")
    transfer += ("--disaggregation-bootstrap-port", bootstrap_port)
    workers = [
        serve(folder, device, "--disaggregation-mode", role, *transfer, *arguments, **options)
        for role in ("prefill", "decode")
    ]
    for worker in workers:
        worker.wait_for()
    return workers


def check_workers(workers, error):
    prefill, decode = summaries(*workers)
    print(error, prefill, decode)
    assert max(map(len, PROMPTS)) > MODEL.window
    assert error < LOGPROB_LIMIT
    assert (prefill["role"], decode["role"]) == ("prefill", "decode")
    assert prefill["map"] == decode["map"]
    assert (prefill["rows"], decode["rows"]) == ("2048", "16")


LIMITS = ("--chunked-prefill-size", 2048, "--max-running-requests", 16)


@pytest.mark.skipif(
    not (ctypes.util.find_library("ibverbs") or os.environ.get("CI")),
    reason="Mooncake needs the libibverbs1 package",
)
def test_prefill_and_decode_workers_behind_the_router(checkpoint, serve, probe, cleanup, tmp_path):
    folder, reference = checkpoint()
    bootstrap_port = free_port()
    # By default both workers would touch CUDA.
    on_cpu = (
        "--disaggregation-decode-retraction-backup",
        "cpu_tensor",
        "--disable-overlap-schedule",
    )
    env = {"LAGUNA_PROBE_CPU_TRANSFER": "1", "MC_TCP_BIND_ADDRESS": HOST}
    prefill, decode = workers = start_workers(
        serve, folder, "cpu", bootstrap_port, *LIMITS, *on_cpu, path=[probe], env=env
    )
    command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    command += ["--prefill", prefill.url, str(bootstrap_port), "--decode", decode.url]
    command += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
    router = Process(command, free_port(), tmp_path / "router.log", server_environment("cpu"))
    cleanup.enter_context(router)
    wait_until_routing(router)
    check_workers(workers, reference.median_error(ask(router)))


def wait_until_routing(router):
    """The router listens before it has registered the workers."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(LagunaError):
            ask(router, PROMPTS[:1])
            return
        time.sleep(1)
    pytest.fail(router.output())


@pytest.mark.gpu
def test_prefill_and_decode_workers_on_the_gpu(checkpoint, serve):
    folder, reference = checkpoint(replace(MODEL, tier="TR2"))
    port = free_port()
    env = {"MC_TCP_BIND_ADDRESS": HOST}
    workers = start_workers(serve, folder, "cuda", port, *LIMITS, env=env)

    check_workers(workers, reference.median_error(ask_both(workers, port)))


def ask_both(workers, bootstrap_port):
    """What a router does: both workers get the request, and the decode worker answers it."""
    count = len(PROMPTS)
    meeting = {
        "bootstrap_host": [HOST] * count,
        "bootstrap_port": [bootstrap_port] * count,
        "bootstrap_room": [10**9 + room for room in range(count)],
    }
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda worker: ask(worker, **meeting), workers))[1]
