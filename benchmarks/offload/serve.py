"""Serve the whole Laguna-S pack within a part of the card, under skewed routing, and time it."""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import torch

from benchmarks.layer.cases import SERVED_LAYERS
from benchmarks.provenance import RESULTS, commit_to_record, file_stem
from benchmarks.report.model_tables import serve_table
from benchmarks.serve.models import STOCK, pack_bytes, write_pack
from benchmarks.serve.run import CONTENDERS, Contender, say, sglang_arguments, started, take_turns
from benchmarks.serve.timing import Workload
from benchmarks.serve.turn import Turn
from sglang_laguna.backend import OFFLOAD_FLAG
from sglang_laguna.bench.versions import versions
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.random_model import LAGUNA_S, RandomLaguna, Tensors
from sglang_laguna.units import GIB

WORKLOAD = Workload(requests=(1, 4), routed_requests=4, cache_tokens=8192)
SERVERS = ("resident", "offloaded", "exllamav3")
_TRIES = 3  # at bringing a server to just within the limit
# A first guess at what each holds beside its weights.
_OTHER_BYTES = {"offloaded": 4 * GIB, "exllamav3": 3 * GIB}

Figures = dict[str, Any]


@dataclass(frozen=True)
class SkewedLaguna(RandomLaguna):
    """The busier half of a layer's experts gets three quarters of the routes, as Granite's does."""

    router_bias: float = 0.03  # its standard deviation

    def config(self) -> dict[str, Any]:
        return super().config() | {"random_router_bias": self.router_bias}

    def layer_tensors(self, layer: int) -> Tensors:
        tensors, rng = super().layer_tensors(layer), torch.Generator().manual_seed(layer)
        for name, tensor in tensors.items():
            if name.endswith("e_score_correction_bias"):
                tensor.normal_(std=self.router_bias, generator=rng)
        return tensors


def offloaded(gib: int) -> Contender:
    return Contender("sglang", (*CONTENDERS["packed"].arguments, OFFLOAD_FLAG, str(gib)))


def exllama_on_cpu(experts: int) -> Contender:
    """So many of each layer, with its pinned arena, through which it streams and promotes them."""
    env = {"EXL3_MOE_CPU_SPLIT": str(experts), "EXL3_MOE_PINNED_ARENA": "1"}
    return Contender("exllamav3", env=env)


def within(
    limit: float, measure: Callable[[int], Figures], amount: int, first: Figures, unit: float
) -> Figures:
    """With an amount that leaves under a GiB of the limit free. Each frees about `unit` bytes."""
    tried = {amount: first}
    while "failure" not in tried[amount] and len(tried) < _TRIES:
        excess = tried[amount]["card_bytes"] - limit
        amount = max(1, amount + round((excess + GIB / 2) / unit))
        if -GIB < excess <= 0 or amount in tried:
            break
        tried[amount] = measure(amount)
    kept = [it for it, figures in tried.items() if figures.get("card_bytes", limit + 1) <= limit]
    return tried[min(kept, default=max(tried))]


def link_gb_s() -> float:
    """The copy engine's best, from pinned memory."""
    host = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)
    card, seconds = host.cuda(), []
    for _ in range(5):
        start = time.perf_counter()
        card.copy_(host)
        seconds.append(time.perf_counter() - start)
    return round(GIB / min(seconds) / 1e9, 1)


def _compare(model: RandomLaguna, args: argparse.Namespace, scratch: Path) -> int:
    card, limit = torch.cuda.get_device_properties(0), args.limit_gib * GIB
    size = "" if args.layers == SERVED_LAYERS else f"-{args.layers}-layers"
    path = args.out / f"{file_stem(card.name)}-serve-offload{size}.json"
    write_pack(model, pack := (args.pack or scratch / "pack").resolve())
    run = {"commit": args.commit, "versions": versions(), "card_id": str(card.uuid)}
    logs = args.logs or Path(tempfile.mkdtemp(prefix="laguna-serve-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    say(f"the logs go to {logs}")

    def measure(contenders: dict[str, Contender]) -> Iterator[tuple[str, Figures]]:
        turns = {}
        for name, contender in contenders.items():
            flags = [*sglang_arguments(WORKLOAD), *contender.arguments]
            flags = flags if contender.engine == "sglang" else []
            folder = Path(tempfile.mkdtemp(dir=scratch))
            turns[name] = Turn(contender.engine, pack, model.vocab, WORKLOAD, folder, flags)
        with started(turns, logs, contenders) as workers:
            for name, figures in take_turns(workers, args.patience):
                given = {"arguments": turns[name].arguments, "env": dict(contenders[name].env)}
                yield name, figures | given | {"pack_bytes": pack_bytes(pack)} | run

    def record(name: str, figures: Figures) -> None:
        servers[name] = figures | (link if name == "offloaded" else {})
        write_json(path, data)

    bits = STOCK.config()["quantization_config"]["bits"]
    expert_in_every_layer = model.sparse_layers * 3 * model.hidden * model.width * bits / 8
    ways = {"offloaded": (offloaded, GIB), "exllamav3": (exllama_on_cpu, expert_in_every_layer)}
    excess = {name: pack_bytes(pack) + other - limit for name, other in _OTHER_BYTES.items()}
    guesses = {name: max(1, ceil(excess[name] / unit)) for name, (_, unit) in ways.items()}
    first = {"resident": CONTENDERS["packed"]}
    first |= {name: contender(guesses[name]) for name, (contender, _) in ways.items()}

    servers: dict[str, Figures] = {}
    data = {"card": card.name, "layers": args.layers, "workload": asdict(WORKLOAD)}
    data |= {"limit_bytes": int(limit), "servers": servers}
    link = {"link_gb_s": link_gb_s()}
    for name, figures in measure({name: first[name] for name in SERVERS if name in args.servers}):
        record(name, figures)

    def again(name: str, amount: int) -> Figures:
        return dict(measure({name: ways[name][0](amount)}))[name]

    for name in (name for name in ways if name in servers):
        unit = ways[name][1]
        record(name, within(limit, partial(again, name), guesses[name], servers[name], unit))
    print(f"{serve_table(data)}\nWrote {path}")
    return int(any("failure" in figures for figures in servers.values()))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.offload.serve", description=__doc__)
    add = parser.add_argument
    add("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    add("--layers", type=int, default=SERVED_LAYERS, help="fewer make a quick trial")
    add("--limit-gib", type=float, default=24, help="of the card, for all that a server holds")
    add("--pack", type=Path, help="a folder that keeps the pack for later runs")
    add("--patience", type=float, default=900, help="seconds for the imports, and for each turn")
    add("--out", type=Path, default=RESULTS, help="the folder for the results")
    add("--logs", type=Path, help="the folder for the servers' logs")
    add("--commit", help="the code's commit, where git cannot tell")
    args = parser.parse_args(argv)
    if args.layers < 5:
        parser.error("--layers must be at least 5, or less than a GiB can be offloaded")
    args.commit = commit_to_record(parser, args.commit)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    model = SkewedLaguna(**vars(replace(LAGUNA_S, sparse_layers=args.layers - 1)))
    try:
        with tempfile.TemporaryDirectory(prefix="laguna-serve-") as scratch:
            return _compare(model, args, Path(scratch))
    except LagunaError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
