"""The peak memory of each stage of `--bpw`, at one size of layer and at a quarter of it.

    python -m benchmarks.encoder.memory [--experts 128] [--hidden 1024] [--width 512]

The model is random, in bf16, with two layers. Each stage runs in a process of its own. Encoding
stops after each layer's first batch, since the others need no more, and copies its result to them.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import random
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from sglang_laguna.bench.versions import versions
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.jobs import Job
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.pipeline import convert
from sglang_laguna.convert.request import Request
from sglang_laguna.convert.settings import CalibrationOptions, PlanOptions
from sglang_laguna.convert.stages.encode import LayerEncoder
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.writers import write_dequantized

LAYERS = 2


def write_source(folder: Path, experts: int, hidden: int, width: int) -> None:
    write_dequantized(small := RandomLaguna(), folder / "small")
    config = transformers.Qwen3MoeConfig(
        vocab_size=small.vocab,
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_hidden_layers=LAYERS,
        num_experts=experts,
        num_experts_per_tok=2,
        num_attention_heads=hidden // 128,
        num_key_value_heads=1,
    )
    with compute_device():
        model = transformers.Qwen3MoeForCausalLM._from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "source", max_shard_size="5GB")
    for path in (folder / "small").glob("tokenizer*"):
        path.rename(folder / "source" / path.name)
    letters = random.Random(0).choices(range(33, 600), k=1 << 18)
    (folder / "text").write_text("".join(map(chr, letters)), encoding="utf-8")


def run_stage(folder: Path, stage: Stage, tokens: int) -> dict[str, float]:
    """The process's peak in GB, less what it held once its libraries were loaded."""
    encode, first = LayerEncoder.encode, {}

    def encode_once(self: LayerEncoder, jobs: list[Job], device: torch.device) -> Any:
        kind = jobs[0].layer, jobs[0].sides
        if kind not in first:
            first[kind] = encode(self, jobs, device)[0][1]
        return [(job, first[kind]) for job in jobs]

    calibration = CalibrationOptions(folder / "text", tokens)
    plan = PlanOptions(bpw=3.0, rates="3", min_routed_tokens=1)
    request = Request(str(folder / "source"), folder / "out", calibration, plan, True, stage=stage)
    before = _resident_gb("VmRSS")
    with patch.object(LayerEncoder, "encode", encode_once):
        convert(request, lambda text: None)
    peaks = {"ram_gb": _resident_gb("VmHWM") - before}
    if torch.cuda.is_available():
        peaks["gpu_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return peaks


def measure(experts: int, hidden: int, width: int, tokens: int) -> dict[str, Any]:
    row: dict[str, Any] = {"experts": experts, "layer_gb": 2 * 3 * experts * hidden * width / 1e9}
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_source, Path(folder), experts, hidden, width).result()
        for stage in Stage:
            row[stage] = pool.submit(run_stage, Path(folder), stage, tokens).result()
    return row


def _resident_gb(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name, default in {"experts": 128, "hidden": 1024, "width": 512, "tokens": 4096}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    counts = args.experts // 4, args.experts
    rows = [measure(count, args.hidden, args.width, args.tokens) for count in counts]
    report = {"device": compute_device().type, "versions": versions(), "settings": vars(args)}
    print(json.dumps(report | {"rows": rows}, indent=1))


if __name__ == "__main__":
    main()
