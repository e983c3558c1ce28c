"""Time the encode stage on random experts of Laguna-S's size: python -m benchmarks.encoder"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from sglang_laguna.bench.versions import versions
from sglang_laguna.convert.devices import compute_device, compute_devices
from sglang_laguna.convert.options import DEFAULT_TOKENS
from sglang_laguna.convert.outputs.published import PublishedOutput
from sglang_laguna.convert.outputs.stock import StockOutput
from sglang_laguna.convert.quantizers.scales import hidden_scales
from sglang_laguna.convert.quantizers.trellis import batch_size
from sglang_laguna.convert.settings import CalibrationSettings, PlanOptions
from sglang_laguna.convert.sources.expert import Side, SourceExpert
from sglang_laguna.convert.stages.encode import encode_layer
from sglang_laguna.convert.stages.sensitivity import summarise
from sglang_laguna.convert.work.folder import (
    LayerSplit,
    RoutedInputs,
    Sensitivity,
    Work,
)
from sglang_laguna.convert.work.records import write_record
from sglang_laguna.formats.synthetic import random_nvfp4
from sglang_laguna.storage.files import write_json

PLANS = ("bpw", "tier")
LAGUNA_S: dict[str, Any] = {
    "model_type": "laguna",
    "num_hidden_layers": 2,
    "hidden_size": 3072,
    "moe_intermediate_size": 1024,
    "num_experts": 256,
    "num_experts_per_tok": 10,
}


def write_calibration(work: Work, config: dict[str, Any], tokens: int) -> None:
    """What calibrating leaves for layer 1, from random numbers."""
    write_json(work.config_path, config)
    write_record(work.calibration_path, CalibrationSettings("", "", tokens, 2048))
    spec, files, device = work.spec(), work.layer(1), compute_device()
    x, gradients = torch.randn(2, tokens, spec.hidden, device=device, dtype=torch.bfloat16)
    weights, ids = torch.rand(tokens, spec.num_experts, device=device).topk(spec.top_k)
    files.write_inputs(RoutedInputs(x, ids.short(), weights / spec.top_k))
    files.write_gradient_summary(summarise(gradients))
    shared = (hidden_scales([x[:256].float()], torch.Generator()) for _ in Side)
    sides = (Sensitivity(torch.ones(spec.num_experts), vector) for vector in shared)
    files.write_sensitivity(dict(zip(Side, sides, strict=True)))


def seconds_an_expert(work: Work, ids: list[int], bits: int, as_bpw: bool) -> float:
    """With reading the layer's inputs, Hessians, checks and writing."""
    spec, rng = work.spec(), torch.Generator(compute_device()).manual_seed(0)
    settings = (PlanOptions(bpw=bits) if as_bpw else PlanOptions(None, 1, bits)).resolve(spec)
    write_record(work.plan_path, settings)
    hot = [expert for expert in range(spec.num_experts) if expert not in ids]
    work.layer(1).write_split(LayerSplit(hot, ids, [], {side: [bits] * len(ids) for side in Side}))
    shapes = {name: spec.matrix_shape(name)[::-1] for name in ("gate", "up", "down")}
    experts: dict[int | None, SourceExpert] = {
        expert: {name: random_nvfp4((), *shape, rng).to("cpu") for name, shape in shapes.items()}
        for expert in ids
    }
    output = (StockOutput if as_bpw else PublishedOutput)(work.folder, work, spec, settings)
    start = time.perf_counter()
    jobs = output.expert_jobs(1)
    encode_layer(work, jobs, lambda job: experts[job.expert], output.write, lambda done: None)
    return (time.perf_counter() - start) / len(ids)


def warm_up(bits: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Work(Path(folder))
        write_calibration(
            work, LAGUNA_S | {"hidden_size": 512, "moe_intermediate_size": 256}, 16384
        )
        seconds_an_expert(work, [0, 1], bits, as_bpw=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, choices=(2, 3, 4), default=3)
    count = parser.add_mutually_exclusive_group()
    count.add_argument("--experts", type=int, default=18)
    count.add_argument("--batches", type=int, help="as many experts as fill this many batches")
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=PLANS)
    parser.add_argument("--hidden", type=int, default=LAGUNA_S["hidden_size"])
    parser.add_argument("--width", type=int, default=LAGUNA_S["moe_intermediate_size"])
    args, on_gpu = parser.parse_args(), torch.cuda.is_available()
    if args.batches:
        args.experts = args.batches * batch_size(args.hidden, args.width, compute_device())
    report: dict[str, Any] = {
        "card": torch.cuda.get_device_name() if on_gpu else "cpu",
        "devices": len(compute_devices()),
        "versions": versions(),
        "bits": args.bits,
        "experts": args.experts,
        "hidden": args.hidden,
        "width": args.width,
    }
    if not 0 < args.experts <= (most := LAGUNA_S["num_experts"]):
        parser.error(f"the layer has from 1 to {most} experts to encode")
    with tempfile.TemporaryDirectory() as folder:
        work = Work(Path(folder))
        sizes = {"hidden_size": args.hidden, "moe_intermediate_size": args.width}
        write_calibration(work, LAGUNA_S | sizes, DEFAULT_TOKENS)
        if on_gpu:  # start CUDA's libraries, which a conversion does once
            warm_up(args.bits)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        for name in args.plans:
            seconds = seconds_an_expert(work, list(range(args.experts)), args.bits, name == "bpw")
            report[f"seconds_an_expert_{name}"] = seconds
    if on_gpu:
        report["peak_reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
