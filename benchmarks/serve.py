"""Serve random Laguna-S layers with real SGLang, as stock NVFP4 and on laguna_hybrid."""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import checkpoints
from benchmarks.cases import TIERS, tier_name
from benchmarks.client import (
    Workload,
    decode_figures,
    distinct_experts,
    load_client,
    prefill_figures,
)
from benchmarks.provenance import RESULTS, commit_to_record, file_stem
from benchmarks.tables import serve_table
from sglang_laguna.backend import NAME
from sglang_laguna.bench.versions import versions
from sglang_laguna.ops.settings import ACTIVATIONS_SETTING
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.network import HOST, loopback_only
from sglang_laguna.testing.random_model import LAGUNA_S, RandomLaguna
from sglang_laguna.testing.server import Process, start_server

# Both checkpoints of Laguna-S together, rounded up.
_DISK_GB, _DISK_GB_A_LAYER = 4, 2.8
_KV_TOKENS = 32768
_BEGAN = time.monotonic()


@dataclass(frozen=True)
class Contender:
    checkpoint: str
    backend: str
    env: Mapping[str, str] = field(default_factory=dict)
    decodes: bool = True


def contenders(tier: str, stock_backend: str) -> dict[str, Contender]:
    chosen = {"ours": Contender(checkpoints.OURS, NAME)}
    if TIERS[tier].has_mul1:  # int8 changes only large batches
        chosen["ours_int8"] = replace(
            chosen["ours"], env={ACTIVATIONS_SETTING: "int8"}, decodes=False
        )
    return chosen | {"stock": Contender(checkpoints.STOCK, stock_backend)}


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
        "--sleep-on-idle",  # while another server has its turn
        *("--mem-fraction-static", "0.95"),  # or the others' weights would leave it no cache
    ]


def compare_servers(
    model: RandomLaguna,
    scratch: Path,
    arguments: Sequence[str],
    workload: Workload,
    logs: Path,
    chosen: Mapping[str, Contender],
    together: bool,
    results: dict[str, dict[str, Any]],
) -> None:
    """Fills each server's results as it goes, so that a failure keeps what came before it.

    The host's speed drifts by more than the backends differ, so the servers take turns.
    """
    servers: dict[str, Process] = {}
    lifetimes = {name: ExitStack() for name in chosen}

    def start(name: str) -> None:
        contender, log = chosen[name], logs / f"{name}.log"
        flags = [*arguments, "--moe-runner-backend", contender.backend]
        server = start_server(
            scratch / contender.checkpoint, model.device, log, flags, contender.env
        )
        servers[name] = lifetimes[name].enter_context(server)
        if not together:  # the next one's weights would count as this one's
            servers[name].wait_for()

    def await_ready(name: str) -> None:
        servers[name].wait_for()
        _say(f"{name}: the server is ready")

    def count_experts(level: int, name: str) -> None:
        count = distinct_experts(servers[name], model, workload, level)
        results[name].setdefault("distinct_experts", {})[str(level)] = round(count, 1)

    def time_decoding(level: int, name: str) -> None:
        report, figures = decode_figures(servers[name], workload, level), results[name]
        rates = figures.setdefault("turns", {}).setdefault(str(level), [])
        rates.append(round(report["output_throughput"], 1))
        figures.setdefault("tokens_per_second", {})[str(level)] = statistics.median(rates)
        if not together:
            state = report["server_info"]["internal_states"][0]
            figures["weight_gib"] = state["memory_usage"]["weight"]
        _say(f"{name}: {rates[-1]} tokens a second at concurrency {level}")

    def time_prefill(name: str) -> None:
        report = prefill_figures(servers[name], workload)
        results[name]["first_token_ms"] = round(report["median_ttft_ms"], 2)

    def take_turns(step: Callable[[str], None], names: Sequence[str]) -> None:
        for name in names:
            if "failure" in results[name]:
                continue
            try:
                step(name)
            except (Exception, SystemExit) as error:  # the client exits on some faults
                traceback.print_exc()
                results[name]["failure"] = f"{type(error).__name__}: {error}".splitlines()[0]
                lifetimes[name].close()

    decoding = [name for name, contender in chosen.items() if contender.decodes]
    with loopback_only(), ExitStack() as running:
        for lifetime in lifetimes.values():
            running.enter_context(lifetime)
        for step in (start, await_ready, time_prefill):
            take_turns(step, list(chosen))
        for level in workload.concurrency:
            take_turns(partial(count_experts, level), decoding)
            take_turns(partial(time_decoding, level), decoding * workload.turns)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    commit = commit_to_record(parser, args.commit)
    if min(args.sparse_layers, args.turns, args.rounds, *args.concurrency) < 1:
        parser.error("--sparse-layers, --turns, --rounds and --concurrency must be at least 1")
    needed = _DISK_GB + _DISK_GB_A_LAYER * args.sparse_layers
    if not args.scratch.is_dir() or shutil.disk_usage(args.scratch).free < needed * 1e9:
        parser.error(f"--scratch must be a folder with {needed:.0f} GB free, unlike {args.scratch}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    os.environ["no_proxy"] = HOST  # for the client
    # Or the user's shell could put int8 under the plain name.
    os.environ.pop(ACTIVATIONS_SETTING, None)
    sized = replace(LAGUNA_S, sparse_layers=args.sparse_layers, device="cuda")
    model, chosen = checkpoints.in_tier(sized, args.tier), contenders(args.tier, args.stock_backend)
    workload = Workload(tuple(sorted(set(args.concurrency))), rounds=args.rounds, turns=args.turns)
    card = torch.cuda.get_device_name()
    shared = [*server_arguments(workload), *args.server_arguments]
    data: dict[str, Any] = {
        "card": card,
        "versions": versions(),
        "commit": commit,
        "tier": args.tier,
        "sparse_layers": args.sparse_layers,
        "workload": asdict(workload),
        "server_arguments": shared,
        "servers": {name: {"backend": each.backend} for name, each in chosen.items()},
    }
    path = args.out / f"{file_stem(card)}-serve-{args.tier.lower()}.json"
    logs = args.logs or Path(tempfile.mkdtemp(prefix="laguna-serve-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        _say(f"writing two checkpoints in {scratch}; logs go to {logs}")
        with checkpoints.writing(model, Path(scratch)):
            load_client()  # while this process would only wait
        try:
            compare_servers(
                model, Path(scratch), shared, workload, logs, chosen, args.together, data["servers"]
            )
        finally:
            write_json(path, data)
    print(f"{serve_table(data)}\nWrote {path}")
    return int(any("failure" in figures for figures in data["servers"].values()))


def _say(text: str) -> None:
    print(f"{time.monotonic() - _BEGAN:5.0f} s  {text}", file=sys.stderr, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    add = parser.add_argument
    add("--tier", choices=TIERS, default="mixed", type=tier_name)
    add("--sparse-layers", type=int, default=8)
    add("--concurrency", type=int, nargs="+", default=Workload.concurrency)
    add("--turns", type=int, default=Workload.turns)
    add("--rounds", type=int, default=Workload.rounds, help="full batches in a turn")
    add("--stock-backend", default="auto", help="the stock server's --moe-runner-backend")
    add("--together", action="store_true", help="start all at once, and leave weight memory out")
    add("--scratch", type=Path, default=Path(tempfile.gettempdir()), help="for the checkpoints")
    add("--out", type=Path, default=RESULTS, help="the folder for <card>-serve-<tier>.json")
    add("--logs", type=Path, help="the folder for the servers' and the client's logs")
    add("--commit", help="the code's commit, where git cannot tell")
    add("server_arguments", nargs="*", help="after --: more arguments for every server")
    return parser


if __name__ == "__main__":
    sys.exit(main())
