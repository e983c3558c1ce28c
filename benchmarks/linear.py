"""Time Laguna-S's linear layers: packed, in bfloat16 on cuBLAS, and on exllamav3."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.layer.cases import ALL_TOKENS
from benchmarks.provenance import RESULTS, commit_to_record, file_stem
from sglang_laguna.bench import accuracy
from sglang_laguna.bench.gpu import Gpu
from sglang_laguna.bench.linear import LAGUNA_S_LINEARS, calls_a_graph, copy_count, fused
from sglang_laguna.bench.versions import versions
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.synthetic import random_exl3
from sglang_laguna.ops.linear import (
    KernelWeights,
    PackedLinear,
    expect_linear_encodings,
    packed_linear,
    prepare_linear,
)
from sglang_laguna.ops.settings import PORTABLE_SETTING
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.tolerance import OVERALL_LIMIT

CASES = (*((name, bits) for bits in (4, 6) for name in list(LAGUNA_S_LINEARS)[:4]), ("head", 6))
# exllamav3 runs large batches in int8.
_EXLLAMAV3_LIMIT = 5e-2

Product = Callable[[torch.Tensor], torch.Tensor]


class Runner(NamedTuple):
    copies: Sequence[Product]
    dtype: torch.dtype = torch.bfloat16
    limit: float = OVERALL_LIMIT


def ours(matrices: Sequence[Exl3Matrix], gpu: Gpu) -> dict[str, Runner]:
    """As a server has it: each stored matrix has its own input vector."""
    weights = fused(matrices)
    linears = [prepare_linear(weights, gpu.device) for _ in range(copy_count(weights.nbytes, gpu))]

    def run(linear: PackedLinear, portable: bool, x: torch.Tensor) -> torch.Tensor:
        with patch.dict(os.environ, {PORTABLE_SETTING: str(int(portable))}):
            return packed_linear(x, linear)

    return {
        "ours": Runner([partial(run, linear, False) for linear in linears]),
        "portable": Runner([partial(run, linear, True) for linear in linears]),
        "portable_100kb": Runner([partial(run, _on_small_card(it), True) for it in linears]),
    }


def bf16(weight: torch.Tensor, gpu: Gpu) -> Runner:
    count = copy_count(2 * weight.numel(), gpu)
    copies = (weight.to(torch.bfloat16, copy=True) for _ in range(count))
    linear = torch.nn.functional.linear
    return Runner([partial(linear, weight=copy) for copy in copies])


def exllamav3(matrix: Exl3Matrix, gpu: Gpu) -> Runner:
    """One matrix of the fused module's whole size, which is its best case."""
    from exllamav3.modules.quant.exl3 import LinearEXL3

    marker = torch.tensor(MUL1.multiplier).to(torch.int32)
    copies = [
        LinearEXL3(
            None,
            len(matrix.suh),
            len(matrix.svh),
            suh=matrix.suh.clone(),
            svh=matrix.svh.clone(),
            trellis=matrix.trellis.clone(),
            mul1=marker,
        )
        for _ in range(copy_count(matrix.trellis.nbytes, gpu))
    ]
    calls = [partial(copy.forward, params={}) for copy in copies]
    return Runner(calls, torch.float16, _EXLLAMAV3_LIMIT)


def measure(
    name: str, bits: int, counts: Sequence[int], with_exllamav3: bool, gpu: Gpu
) -> Iterator[dict[str, Any]]:
    inputs, outputs = LAGUNA_S_LINEARS[name]
    rng, encoding = torch.Generator(gpu.device).manual_seed(0), Trellis(bits, MUL1)
    matrices = [random_exl3((), inputs, size, encoding, rng) for size in outputs]
    weight = fused(matrices).dequantize(device=gpu.device)
    runners = ours(matrices, gpu) | {"bf16": bf16(weight, gpu)}
    weights = dict.fromkeys(runners, weight)
    if with_exllamav3:
        whole = random_exl3((), inputs, sum(outputs), encoding, rng)
        runners["exllamav3"] = exllamav3(whole, gpu)
        weights["exllamav3"] = fused([whole]).dequantize(device=gpu.device)
    for tokens in counts:
        x = torch.randn(tokens, inputs, generator=rng, device=gpu.device, dtype=torch.bfloat16)
        us = {key: _time(runner, x, weights[key], gpu) for key, runner in runners.items()}
        yield {"name": name, "bits": bits, "tokens": tokens, "us": us}


def _time(runner: Runner, x: torch.Tensor, weight: torch.Tensor, gpu: Gpu) -> float:
    given, count = x.to(runner.dtype), calls_a_graph(len(x), len(runner.copies))
    outputs = gpu.capture([partial(call, given) for call in islice(cycle(runner.copies), count)])
    expected = accuracy.sample(x).float() @ weight.T
    for out in (outputs[0], outputs[-1]):
        accuracy.check([out.bfloat16()], expected, runner.limit)
    return round(gpu.time(), 2)


def _on_small_card(linear: PackedLinear) -> PackedLinear:
    weights = linear.weights
    assert isinstance(weights, KernelWeights) and weights.kernels
    kernels = replace(weights.kernels, card=replace(weights.kernels.card, shared_bytes=100 << 10))
    return replace(linear, weights=replace(weights, kernels=kernels))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.linear", description=__doc__)
    add = parser.add_argument
    add("--tokens", nargs="+", type=int, default=ALL_TOKENS)
    add("--no-exllamav3", action="store_true", help="leave that peer out")
    add("--out", type=Path, default=RESULTS, help="the folder for <card>-linear.json")
    add("--commit", help="the code's commit, where git cannot tell")
    args = parser.parse_args(argv)
    commit, gpu = commit_to_record(parser, args.commit), Gpu()
    expect_linear_encodings(Trellis(bits, MUL1) for _, bits in CASES)
    rows: list[dict[str, Any]] = []
    results = {
        "card": gpu.name,
        "commit": commit,
        "versions": versions(),
        "bytes_per_second": gpu.bytes_per_second,
        "flops_per_second": gpu.flops_per_second,
        "rows": rows,
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, bits in CASES:
        with torch.inference_mode():
            for row in measure(name, bits, args.tokens, not args.no_exllamav3, gpu):
                rows.append(row)
                print(name, bits, row["tokens"], row["us"], file=sys.stderr, flush=True)
        gpu.release()
        write_json(args.out / f"{file_stem(gpu.name)}-linear.json", results)


if __name__ == "__main__":
    main()
