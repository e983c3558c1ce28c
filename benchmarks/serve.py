"""Serve random Laguna-S layers with real SGLang, as stock NVFP4 and on laguna_hybrid."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import PUBLISHED_TIERS
from benchmarks.client import (
    Workload,
    decode_figures,
    distinct_experts,
    load_client,
    prefill_figures,
)
from benchmarks.provenance import RESULTS, current_commit, file_stem, versions, write_json
from benchmarks.tables import serve_table
from sglang_laguna.backend import NAME
from sglang_laguna.testing.network import HOST, loopback_only
from sglang_laguna.testing.random_model import LAGUNA_S, RandomLaguna
from sglang_laguna.testing.server import Process, start_server
from sglang_laguna.testing.writers import write_hybrid, write_stock

_WRITERS: dict[str, Callable[[RandomLaguna, Path], None]] = {
    "stock": write_stock,
    "ours": write_hybrid,
}
# Both checkpoints of Laguna-S together, rounded up.
_DISK_GB, _DISK_GB_A_LAYER = 4, 2.8
_KV_TOKENS = 32768
_BEGAN = time.monotonic()


def write_checkpoints(model: RandomLaguna, scratch: Path) -> None:
    """In other processes, whose GPU memory is gone before a server measures its own."""
    with ProcessPoolExecutor(len(_WRITERS), multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(write, model, scratch / name) for name, write in _WRITERS.items()]
        load_client()  # while this process would only wait
        for job in jobs:
            job.result()


def server_arguments(workload: Workload) -> list[str]:
    return [
        *("--max-total-tokens", str(_KV_TOKENS)),
        *("--max-running-requests", str(max(workload.concurrency))),
        *("--cuda-graph-max-bs-decode", str(max(workload.concurrency))),
        *("--cuda-graph-bs-decode", *map(str, workload.concurrency)),
        *("--chunked-prefill-size", str(workload.long_prompt_tokens)),
        "--disable-prefill-cuda-graph",
        "--disable-radix-cache",
        "--enable-return-routed-experts",
        "--sleep-on-idle",  # while the other server has its turn
    ]


def compare_servers(
    model: RandomLaguna,
    scratch: Path,
    arguments: Sequence[str],
    workload: Workload,
    logs: Path,
    results: dict[str, dict[str, Any]],
) -> None:
    """Fills each server's results as it goes, so that a failure keeps what came before it.

    The host's speed drifts by more than the backends differ, so the servers take turns.
    """
    servers: dict[str, Process] = {}

    def start(name: str) -> None:
        flags = [*arguments, "--moe-runner-backend", results[name]["backend"]]
        server = start_server(scratch / name, model.device, logs / f"{name}.log", flags)
        servers[name] = running.enter_context(server)
        server.wait_for()  # before the next starts, whose weights would count as this one's
        _say(f"{name}: the server is ready")

    def count_experts(level: int, name: str) -> None:
        count = distinct_experts(servers[name], model, workload, level)
        results[name].setdefault("distinct_experts", {})[str(level)] = round(count, 1)

    def time_decoding(level: int, name: str) -> None:
        report, figures = decode_figures(servers[name], workload, level), results[name]
        rates = figures.setdefault("turns", {}).setdefault(str(level), [])
        rates.append(round(report["output_throughput"], 1))
        figures.setdefault("tokens_per_second", {})[str(level)] = statistics.median(rates)
        state = report["server_info"]["internal_states"][0]
        figures["weight_gib"] = state["memory_usage"]["weight"]
        _say(f"{name}: {rates[-1]} tokens a second at concurrency {level}")

    def time_prefill(name: str) -> None:
        report = prefill_figures(servers[name], workload)
        results[name]["first_token_ms"] = round(report["median_ttft_ms"], 2)

    steps: list[Callable[[str], None]] = [start]
    for level in workload.concurrency:
        steps += [partial(count_experts, level), *[partial(time_decoding, level)] * workload.turns]
    with loopback_only(), ExitStack() as running:
        for step, name in product([*steps, time_prefill], results):
            if "failure" in results[name]:
                continue
            try:
                step(name)
            except (Exception, SystemExit) as error:  # the client exits on some faults
                traceback.print_exc()
                results[name]["failure"] = f"{type(error).__name__}: {error}".splitlines()[0]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    commit = args.commit or current_commit()
    if commit is None:
        parser.error("this is not a git checkout: name the code with --commit")
    if min(args.sparse_layers, *args.concurrency) < 1:
        parser.error("--sparse-layers and --concurrency must be at least 1")
    needed = _DISK_GB + _DISK_GB_A_LAYER * args.sparse_layers
    if not args.scratch.is_dir() or shutil.disk_usage(args.scratch).free < needed * 1e9:
        parser.error(f"--scratch must be a folder with {needed:.0f} GB free, unlike {args.scratch}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    os.environ["no_proxy"] = HOST  # for the client
    model = replace(LAGUNA_S, sparse_layers=args.sparse_layers, tier=args.tier)
    model = replace(model, fused_global_scales=True, device="cuda")
    workload, card = Workload(tuple(sorted(set(args.concurrency)))), torch.cuda.get_device_name()
    shared = [*server_arguments(workload), *args.server_arguments]
    data: dict[str, Any] = {
        "card": card,
        "versions": versions(),
        "commit": commit,
        "tier": args.tier,
        "sparse_layers": args.sparse_layers,
        "workload": asdict(workload),
        "server_arguments": shared,
        "servers": {"ours": {"backend": NAME}, "stock": {"backend": args.stock_backend}},
    }
    path = args.out / f"{file_stem(card)}-serve-{args.tier.lower()}.json"
    logs = args.logs or Path(tempfile.mkdtemp(prefix="laguna-serve-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        _say(f"writing two checkpoints in {scratch}; logs go to {logs}")
        write_checkpoints(model, Path(scratch))
        try:
            compare_servers(model, Path(scratch), shared, workload, logs, data["servers"])
        finally:
            write_json(path, data)
    print(f"{serve_table(data)}\nWrote {path}")
    return int(any("failure" in figures for figures in data["servers"].values()))


def _say(text: str) -> None:
    print(f"{time.monotonic() - _BEGAN:5.0f} s  {text}", file=sys.stderr, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    add = parser.add_argument
    add("--tier", choices=PUBLISHED_TIERS, default="TR3", type=str.upper)
    add("--sparse-layers", type=int, default=8)
    add("--concurrency", type=int, nargs="+", default=Workload.concurrency)
    add("--stock-backend", default="auto", help="the stock server's --moe-runner-backend")
    add("--scratch", type=Path, default=Path(tempfile.gettempdir()), help="for the checkpoints")
    add("--out", type=Path, default=RESULTS, help="the folder for <card>-serve-<tier>.json")
    add("--logs", type=Path, help="the folder for the servers' and the client's logs")
    add("--commit", help="the code's commit, where git cannot tell")
    add("server_arguments", nargs="*", help="after --: more arguments for both servers")
    return parser


if __name__ == "__main__":
    sys.exit(main())
