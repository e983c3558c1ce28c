"""How fast Laguna-S tail files load from a warm page cache: `python -m benchmarks.loading`."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.sharding import Shard
from sglang_laguna.checkpoint.synthetic import LAGUNA_S
from sglang_laguna.checkpoint.synthetic_writer import write_hybrid

REPEATS = 3


def measure(folder: Path, shard: Shard) -> tuple[float, float, float]:
    """Gigabytes a second: of the tail, of the tail with the start-up checks, of hot experts."""
    start = time.perf_counter()
    checkpoint = open_checkpoint(folder)
    opened, tail_bytes = time.perf_counter(), 0
    for layer in checkpoint.tier_map.layers:
        tail = checkpoint.read_tail(layer, shard)
        assert tail is not None
        tail_bytes += sum(
            t.nbytes for m in (tail.gate, tail.up, tail.down) for t in vars(m).values()
        )
    tail_read = time.perf_counter()
    for layer in checkpoint.tier_map.layers:
        checkpoint.read_hot(layer, shard)
    hot_seconds = time.perf_counter() - tail_read
    return (
        tail_bytes / (tail_read - opened) / 1e9,
        tail_bytes / (tail_read - start) / 1e9,
        (checkpoint.expert_bytes(shard) - tail_bytes) / hot_seconds / 1e9,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each takes 1.2 GB of $TMPDIR")
    parser.add_argument("--tier", choices=["TR2", "TR3"], default="TR3")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = replace(
        LAGUNA_S, sparse_layers=arguments.layers, tier=arguments.tier, vocab=512, device=device
    )
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), time.perf_counter()
        write_hybrid(model, folder)
        files = sum(len(plan.tail) for plan in model.tier_map().layers.values())
        print(f"Wrote {files} {model.tier} tail files in {time.perf_counter() - start:.0f} s.")
        print(f"GB/s of one rank's share, median of {REPEATS}, on {os.cpu_count()} cores")
        print("TP    tail  with checks     hot")
        for tp in (1, 2, 4, 8):
            runs = [measure(folder, Shard(tp - 1, tp)) for _ in range(REPEATS)]
            tail, checked, hot = map(statistics.median, zip(*runs, strict=True))
            print(f"{tp:2d} {tail:7.2f} {checked:12.2f} {hot:7.2f}", flush=True)


if __name__ == "__main__":
    main()
