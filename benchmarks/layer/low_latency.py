"""Time one EP rank's share of a layer in DeepEP's low-latency format, and in the standard one."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from benchmarks.layer.cases import LOW_LATENCY_TOKENS, LOW_LATENCY_WIRES, MODELS, TIERS, Model
from benchmarks.layer.inputs import clone_weights, draw_layer
from benchmarks.provenance import RESULTS, commit_to_record, file_stem
from benchmarks.report.tables import low_latency_table
from sglang_laguna.bench import accuracy
from sglang_laguna.bench.gpu import Gpu
from sglang_laguna.bench.versions import versions
from sglang_laguna.bench.workload import Batch, copy_count, draw_batches, uniform_routing
from sglang_laguna.ops.layer import HybridLayer, prepare_layer
from sglang_laguna.ops.masked import gather_live_rows, most_live_rows, scatter_live_rows
from sglang_laguna.ops.moe import cast_output, fused_moe
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.workspace import Workspace
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.dispatch import ByExpert, lossless_rows
from sglang_laguna.testing.tolerance import OVERALL_LIMIT

RANKS, MOST_TOKENS = 8, 128  # a rank may send that many, by SGLang's default
_CAPACITY = RANKS * MOST_TOKENS


def measure(gpu: Gpu, model: Model, counts: Sequence[int]) -> Iterator[dict[str, Any]]:
    """`counts` are the tokens that each rank sends."""
    rng = torch.Generator(gpu.device).manual_seed(0)
    experts, top_k = model.num_experts // RANKS, model.top_k
    weights = draw_layer(replace(model, num_experts=experts), TIERS["mixed"], rng)
    copies = copy_count(weights, experts, _CAPACITY, gpu.l2_bytes)
    layers = [prepare_layer(clone_weights(weights), gpu.device) for _ in range(copies)]
    most_rows = most_live_rows(experts, _CAPACITY, top_k)
    plain, padded = (
        Workspace(layers, _CAPACITY, top_k),
        Workspace(layers, most_rows, 1, padded=True),
    )

    def standard(layer: HybridLayer, batch: Batch) -> torch.Tensor:
        options = MoeOptions(ep_size=RANKS)
        total = fused_moe(batch.x, batch.weights, batch.ids, layer, plain, options)
        return cast_output(total, batch.x.dtype)

    def low_latency(layer: HybridLayer, rows: ByExpert, routes: int) -> torch.Tensor:
        received = rows.values, rows.scales, rows.masked_m
        live = gather_live_rows(*received, most_rows, routes, torch.bfloat16)
        total = fused_moe(live.x, live.weights, live.ids, layer, padded, PLAIN, live.padding)
        return scatter_live_rows(total, live, torch.bfloat16)

    for tokens in counts:
        batches = _draw(model, tokens, rng)
        (expected,) = accuracy.expected_rows(weights, [batches], PLAIN)
        outputs = gpu.capture([partial(standard, *pair) for pair in zip(cycle(layers), batches)])
        errors = {"standard": accuracy.check(outputs, expected, OVERALL_LIMIT)}
        us = {"standard": round(gpu.time(), 2)}
        for wire in LOW_LATENCY_WIRES:
            received = [ByExpert.of(it.x, it.ids, experts, _CAPACITY, wire) for it in batches]
            pairs = zip(cycle(layers), received)
            outputs = gpu.capture([partial(low_latency, *pair, tokens * top_k) for pair in pairs])
            combined = [
                rows.combine(out, batch.weights).bfloat16()
                for rows, out, batch in zip(received, outputs, batches, strict=True)
            ]
            errors[wire] = accuracy.check(combined, expected, OVERALL_LIMIT)
            us[wire] = round(gpu.time(), 2)
        yield {"tokens": tokens, "us": us, "error": round(max(errors.values()), 5)}


def _draw(model: Model, tokens: int, rng: torch.Generator) -> list[Batch]:
    """All ranks' tokens, as the first rank's standard dispatcher hands them over."""
    routing, experts = uniform_routing(model.num_experts, model.top_k), model.num_experts // RANKS
    return [
        Batch(
            lossless_rows(len(it.x), model.hidden, rng),
            it.weights,
            it.ids.where(it.ids < experts, -1),
        )
        for it in draw_batches(tokens * RANKS, model.hidden, model.top_k, routing, rng)
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.layer.low_latency", description=__doc__
    )
    add = parser.add_argument
    add("--tokens", nargs="+", type=int, default=LOW_LATENCY_TOKENS, help="that each rank sends")
    add("--out", type=Path, default=RESULTS, help="the folder for <card>-low-latency.json")
    add("--commit", help="the code's commit, where git cannot tell")
    args = parser.parse_args(argv)
    if not all(1 <= tokens <= MOST_TOKENS for tokens in args.tokens):
        parser.error(f"--tokens must be from 1 to {MOST_TOKENS}")
    commit = commit_to_record(parser, args.commit)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    gpu = Gpu()
    rows = list(measure(gpu, MODELS["laguna-s"], args.tokens))
    data = {"card": gpu.name, "versions": versions(), "commit": commit, "low_latency": rows}
    path = args.out / f"{file_stem(gpu.name)}-low-latency.json"
    write_json(path, data)
    print(f"{low_latency_table(data)}\nWrote {path}")


if __name__ == "__main__":
    main()
