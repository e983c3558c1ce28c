"""What encoding costs one real layer, on held-out text.

    python -m benchmarks.quality prepare OUT --original MODEL --source NVFP4_MODEL
    python -m benchmarks.quality measure OUT --layer 12 --json FILE
    python -m benchmarks.quality ask OUT --json FILE

OUT is a conversion of NVFP4_MODEL that has been calibrated and planned. `prepare` runs on the CPU.
`measure` needs CUDA, but nothing beyond OUT/work's JSON files and that layer's folder. `ask` serves
the packed OUT on the CPU.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
import time
from collections.abc import Collection, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.provenance import versions, write_json
from sglang_laguna.checkpoint.layouts.published.tail import read_tail_expert, tail_path
from sglang_laguna.convert.quantizers import trellis
from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.convert.stages.encode import encode_experts, encode_layer
from sglang_laguna.convert.work.folder import (
    RoutedInputs,
    Work,
    read_experts,
    read_tensors,
    write_experts,
    write_tensors,
)
from sglang_laguna.formats.experts import Experts, layer_of
from sglang_laguna.ops.cuda import PORTABLE_SETTING
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.moe import build_kernels, hybrid_moe
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.reports.verify import OVERALL_LIMIT, ROW_LIMIT

HELD_OUT, HOT_WEIGHTS = "held-out.safetensors", "hot-weights.safetensors"
RANDOM_HOT_SETS = 100
ROW_COUNTS = (1, 7, 64, 333, 2048)
STEPS = ("encode", "errors", "kernels")
QUESTIONS = (
    "What is the capital of France?",
    "What is 12 times 12?",
    "Translate into German: The weather is nice today.",
)
ANSWER_TOKENS = 20

Matrices = dict[int, tuple[Any, ...]]  # gate, up and down, by expert


def prepare(work: Work, original: str, source: str, tokens: int) -> None:
    """Save the original's inputs, routes and outputs on held-out text, and the hot experts."""
    from sglang_laguna.convert.data.text import default_documents
    from sglang_laguna.convert.data.tokens import token_rows
    from sglang_laguna.convert.sources.source import Source
    from sglang_laguna.convert.sources.stream import RoutedExperts, StreamedModel, compute_device
    from sglang_laguna.convert.stages.calibrate import record_layer
    from sglang_laguna.storage.hub import fetch_model

    plain, quantized = Source(fetch_model(original)), Source(fetch_model(source))
    layers, device = work.plan().split_layers(plain.spec), compute_device()
    model, origin = StreamedModel(plain, device), work.conversion_id()
    hidden = model.embed(token_rows(plain, default_documents(held_out=True), tokens))
    for layer in range(max(layers) + 1):
        if layer not in layers:
            model.advance(hidden, layer)
            continue
        files, inputs = work.layer(layer), record_layer(model, plain, hidden, layer)[0].to(device)
        experts = RoutedExperts(plain.dense_experts(layer, device))
        output = experts(inputs.x.float(), inputs.ids.long(), inputs.weights)
        write_tensors(files.folder / HELD_OUT, vars(inputs) | {"output": output.bfloat16()}, origin)
        hot = files.split().hot
        stored = zip(hot, quantized.read_experts(layer, hot), strict=True)
        write_experts(files.folder / HOT_WEIGHTS, dict(stored), origin)


class Study:
    def __init__(self, out: Path, layer: int) -> None:
        self.work, self.tail_dir, self.layer = Work(out / "work"), out / "tail", layer
        self.encoder = trellis.load_encoder()
        self.files, self.settings = self.work.layer(layer), self.work.plan()
        self.split, origin = self.files.split(), self.work.conversion_id()
        held_out = read_tensors(self.files.folder / HELD_OUT, "prepare", origin)
        self.original = held_out.pop("output").to(self.encoder.device).double()
        self.inputs = RoutedInputs(**held_out).to(self.encoder.device)
        hot = read_experts(self.files.folder / HOT_WEIGHTS, origin)
        self.stored = self.files.tail_weights() | hot
        self.nvfp4 = {
            expert: tuple(m[p] for p in DenseExpert._fields) for expert, m in self.stored.items()
        }

    def encode(self) -> dict[str, Any]:
        """Run the converter's own encode stage."""
        start, done = time.perf_counter(), []
        encode_layer(self.encoder, self.work, self.tail_dir, self.layer, lambda: done.append(1))
        return {"experts": len(done), "seconds": time.perf_counter() - start}

    def errors(self) -> dict[str, Any]:
        """Relative L2 errors of the layer's output against the original's."""
        hot, everyone = self.split.hot, list(self.nvfp4)
        exact = self._terms(_stack(self.nvfp4, everyone))
        tail = self._written() | self._encoded(hot, calibrated=True)
        coded = self._terms(_stack(tail, everyone))
        plain = self._terms(
            _stack(self._encoded(self.split.tail, calibrated=False), self.split.tail)
        )

        def error(hot_set: Iterable[int], tail_terms: torch.Tensor) -> float:
            is_hot = torch.isin(self.inputs.ids, self.inputs.ids.new_tensor(list(hot_set)))
            return _relative(
                torch.where(is_hot[..., None], exact, tail_terms).sum(1), self.original
            )

        rng = torch.Generator().manual_seed(0)
        draws = (torch.randperm(len(everyone), generator=rng) for _ in range(RANDOM_HOT_SETS))
        chance = [error(draw[: len(hot)].tolist(), coded) for draw in draws]
        return {
            "all_nvfp4": error(everyone, coded),
            "hybrid": error(hot, coded),
            "hybrid_without_hessians": error(hot, plain),
            "random_hot_mean": sum(chance) / len(chance),
            "random_hot_best": min(chance),
        }

    def kernels(self) -> dict[str, Any]:
        """The CUDA paths on the written files, against their dequantized weights in float64."""
        spec, device = self.work.spec(), self.encoder.device
        tiers = _stack(self.nvfp4, self.split.hot), _stack(self._written(), self.split.tail)
        weights = layer_of(spec.num_experts, spec.hidden, tiers).to(device)
        layer = prepare_layer(weights, device)
        x, ids, routing = self.inputs.x, self.inputs.ids.int(), self.inputs.weights
        expected = reference_moe(x, routing, ids, weights, dtype=torch.float64)

        def check() -> dict[str, Any]:
            cases = []
            for rows in sorted({min(rows, len(x)) for rows in (*ROW_COUNTS, len(x))}):
                out = hybrid_moe(x[:rows], routing[:rows], ids[:rows], layer).double()
                wanted = expected[:rows]
                overall, by_row = _relative(out, wanted), (out - wanted).norm(dim=1)
                worst = (by_row / wanted.norm(dim=1)).max().item()
                cases.append({"rows": rows, "overall": overall, "worst_row": worst})
            return {"cases": cases, "against_original": _relative(out, self.original)}

        paths = {}
        for portable in "01":
            with patch.dict(os.environ, {PORTABLE_SETTING: portable}):
                if (path := build_kernels(layer, x.dtype)) not in paths:
                    paths[path] = check()
        passed = all(
            case["overall"] <= OVERALL_LIMIT and case["worst_row"] <= ROW_LIMIT
            for result in paths.values()
            for case in result["cases"]
        )
        return {"paths": paths, "passed": passed}

    def _written(self) -> Matrices:
        spec, tier, bits = self.work.spec(), self.settings.map_tier, self.settings.bits
        paths = {e: tail_path(self.tail_dir, tier, self.layer, e) for e in self.split.tail}
        return {e: read_tail_expert(path, spec, self.layer, e, bits) for e, path in paths.items()}

    def _encoded(self, ids: list[int], calibrated: bool) -> Matrices:
        experts, inputs = {expert: self.stored[expert] for expert in ids}, self.files.inputs()
        results = encode_experts(
            self.encoder, self.layer, experts, inputs, [] if calibrated else ids, self.settings.bits
        )
        return {expert: (result.gate, result.up, result.down) for expert, result in results}

    def _terms(self, tier: Experts[Any]) -> torch.Tensor:
        """Each route's share of the output, `[rows, top_k, hidden]`."""
        spec, inputs = self.work.spec(), self.inputs
        weights = layer_of(spec.num_experts, spec.hidden, [tier.to(inputs.x.device)])
        return reference_moe(
            inputs.x, inputs.weights, inputs.ids, weights, MoeOptions(no_combine=True)
        )


def measure(out: Path, layer: int, report: Path, steps: Collection[str]) -> bool:
    study = Study(out, layer)
    stats, device = study.files.stats(), study.encoder.device
    results: dict[str, Any] = {
        "layer": layer,
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "versions": versions(),
        "bits": study.settings.bits,
        "calibration_tokens": study.work.calibration().tokens,
        "held_out_tokens": len(study.original),
        "hot": study.split.hot,
        "uncalibrated": study.split.uncalibrated,
        "fewest_routed_tokens": min(stats.routed_tokens[expert] for expert in study.split.tail),
    }
    if report.exists():
        results = json.loads(report.read_text()) | results
    # The report is saved after each step, so that a later failure loses nothing.
    for step in steps:
        results[step] = getattr(study, step)()
        print(step, json.dumps(results[step]), flush=True)
        write_json(report, results)
    return "kernels" not in steps or results["kernels"]["passed"]


def ask(model: Path, report: Path) -> None:
    """Serve `model` with real SGLang on the CPU, and save its greedy answers."""
    from sglang_laguna.backend import FLAG
    from sglang_laguna.testing.network import loopback_only
    from sglang_laguna.testing.server import start_server

    answers, arguments = {}, [*FLAG.split(), "--skip-server-warmup"]
    with (
        tempfile.TemporaryDirectory() as folder,
        loopback_only(),
        start_server(model, "cpu", Path(folder, "server.log"), arguments) as server,
    ):
        server.wait_for()
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            body = {"messages": messages, "temperature": 0, "max_tokens": ANSWER_TOKENS}
            reply = server.post("/v1/chat/completions", body)
            reply.raise_for_status()
            answers[question] = reply.json()["choices"][0]["message"]["content"]
            print(question, repr(answers[question]), flush=True)
    write_json(report, {"versions": versions(), "max_tokens": ANSWER_TOKENS, "answers": answers})


def _stack(matrices: Matrices, ids: list[int]) -> Experts[Any]:
    def stack(parts: tuple[Any, ...]) -> Any:
        names = [field.name for field in fields(parts[0])]
        return type(parts[0])(*(torch.stack([getattr(part, n) for part in parts]) for n in names))

    return Experts(tuple(ids), *map(stack, zip(*(matrices[expert] for expert in ids), strict=True)))


def _relative(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return ((found - wanted).norm() / wanted.norm()).item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    steps = parser.add_subparsers(dest="step", required=True)
    first, second, third = map(steps.add_parser, ("prepare", "measure", "ask"))
    for step in (first, second, third):
        step.add_argument("out", type=Path)
    first.add_argument("--original", required=True)
    first.add_argument("--source", required=True)
    first.add_argument("--tokens", type=int, default=2048)
    second.add_argument("--layer", type=int, required=True)
    second.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    for step in (second, third):
        step.add_argument("--json", type=Path, required=True)
    args = parser.parse_args()
    if args.step == "prepare":
        prepare(Work(args.out / "work"), args.original, args.source, args.tokens)
    elif args.step == "ask":
        ask(args.out, args.json)
    elif not measure(args.out, args.layer, args.json, args.only):
        raise SystemExit("the CUDA path missed its tolerance")


if __name__ == "__main__":
    main()
