"""How fast Laguna-S experts load from a warm page cache: `python -m benchmarks.startup.loading`."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from threading import Barrier

import torch

from benchmarks.layer.cases import PUBLISHED_TIERS
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.layouts.published.budget import tail_expert_bytes
from sglang_laguna.checkpoint.layouts.published.tail import slice_count
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.testing.random_model import LAGUNA_S
from sglang_laguna.testing.writers import write_hybrid

TP_SIZES = (1, 2, 4, 8)
_PATIENCE_SECONDS = 600  # for the other ranks, of which one may have failed


def time_rank(folder: Path, together: Barrier, shard: Placement) -> list[float]:
    """Seconds until every rank is through the start-up checks, the tail, and the hot experts."""
    marks = []

    def mark() -> None:
        together.wait(_PATIENCE_SECONDS)
        marks.append(time.perf_counter())

    mark()
    checkpoint = open_checkpoint(folder)
    mark()
    for hot in (False, True):
        for layer in checkpoint.layers:
            for group in checkpoint.groups(layer, shard):
                if group.is_hot == hot:
                    checkpoint.read_group(layer, group, shard.ranks)
        mark()
    return [end - start for start, end in pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each takes 1.2 GB of $TMPDIR")
    parser.add_argument("--tier", choices=PUBLISHED_TIERS, default="TR3")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if min(args.layers, args.repeats) < 1:
        parser.error("--layers and --repeats must be at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = replace(LAGUNA_S, sparse_layers=args.layers, tier=args.tier, vocab=512, device=device)
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        context.Pool(max(TP_SIZES), torch.set_num_threads, (1,)) as ranks,  # as in SGLang's workers
        context.Manager() as manager,
    ):
        write_hybrid(model, Path(name))
        plans = model.tier_map().layers.values()
        files = sum(len(plan.tail) for plan in plans)
        slices = slice_count(model.width)
        size = sum(len(p.tail) * tail_expert_bytes(model.spec, p.bits, slices) for p in plans)
        print(f"{files} {model.tier} tail files, {size / 1e9:.1f} GB, on {os.cpu_count()} cores.")
        print(f"All ranks read at once. Median of {args.repeats}.")
        print("TP  checks, s  tail, s  hot, s  tail, GB/s")
        for tp in TP_SIZES:
            work = partial(time_rank, Path(name), manager.Barrier(tp))
            shards = [Placement(rank, tp) for rank in range(tp)]
            runs = [ranks.map(work, shards, chunksize=1)[0] for _ in range(args.repeats)]
            checks, tail, hot = map(statistics.median, zip(*runs, strict=True))
            rate = size / tail / 1e9
            print(f"{tp:2d} {checks:10.1f} {tail:8.1f} {hot:7.1f} {rate:11.2f}", flush=True)


if __name__ == "__main__":
    main()
