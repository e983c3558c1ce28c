"""What encoding costs one real layer of a `--tier` conversion from NVFP4, on held-out text."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from sglang_laguna.bench.accuracy import relative_errors
from sglang_laguna.bench.versions import versions
from sglang_laguna.checkpoint.layouts.published.tail import FIELD_DTYPES, slice_count, tensor_name
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.outputs.published import PublishedOutput
from sglang_laguna.convert.quantizers.trellis import cut_inputs, cut_outputs
from sglang_laguna.convert.sources.expert import Side, activation_of
from sglang_laguna.convert.sources.routed import RoutedExperts
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.stages.calibrate import record_layer
from sglang_laguna.convert.stages.encode import Job, LayerEncoder, encode_layer
from sglang_laguna.convert.work.folder import RoutedInputs, Work
from sglang_laguna.convert.work.records import (
    read_experts,
    read_tensors,
    write_experts,
    write_tensors,
)
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights, layer_of
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.moe import build_kernels, hybrid_moe
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.settings import PORTABLE_SETTING
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.tolerance import OVERALL_LIMIT, ROW_LIMIT

STEPS = ("encode", "errors", "kernels")
HELD_OUT, HOT_WEIGHTS = "held-out.safetensors", "hot-weights.safetensors"
RANDOM_HOT_SETS = 100
ROW_COUNTS = (1, 7, 64, 333, 2048)

Matrices = Mapping[int, Sequence[Any]]  # gate, up and down, by expert


def prepare(out: Path, original: Source, source: Source, rows: list[torch.Tensor]) -> None:
    """Save the original's inputs, routes and outputs on `rows`, and the hot experts."""
    work, device = Work(out / "work"), compute_device()
    layers, origin = work.plan().split_layers(original.spec), work.conversion_id()
    model = StreamedModel(original, rows, device)
    hidden = model.embed()
    for layer in range(max(layers) + 1):
        if layer not in layers:
            model.advance(hidden, layer)
            continue
        files, inputs = work.layer(layer), record_layer(model, original, hidden, layer)[0]
        experts = RoutedExperts(original.dense_experts(layer, device))
        experts.activation = activation_of(original.spec)
        given = inputs.x.float(), inputs.ids.long(), inputs.weights
        output = experts(*(tensor.to(device) for tensor in given)).bfloat16()
        write_tensors(files.folder / HELD_OUT, vars(inputs) | {"output": output}, origin)
        hot = {expert: source.read_expert(layer, expert) for expert in files.split().hot}
        write_experts(files.folder / HOT_WEIGHTS, hot, origin)


class Study:
    def __init__(self, out: Path, layer: int) -> None:
        self.work, self.layer, self.device = Work(out / "work"), layer, compute_device()
        self.spec, self.files = self.work.spec(), self.work.layer(layer)
        self.output = PublishedOutput(out, self.work, self.spec, self.work.plan())
        self.split, origin = self.files.split(), self.work.conversion_id()
        held_out = read_tensors(self.files.folder / HELD_OUT, "prepare", origin)
        self.original = held_out.pop("output").to(self.device).double()
        self.inputs = RoutedInputs(**{name: it.to(self.device) for name, it in held_out.items()})
        hot = read_experts(self.files.folder / HOT_WEIGHTS, origin)
        self.stored = self.files.tail_weights() | hot
        self.nvfp4 = {n: [found[name] for name in PROJECTIONS] for n, found in self.stored.items()}
        self.options = MoeOptions.for_activation(*self.spec.activation)

    def encode(self) -> dict[str, Any]:
        """Run the converter's own encode stage."""
        start = time.perf_counter()
        if jobs := self.output.pending(self.layer):
            encode_layer(
                self.work, jobs, self.stored.__getitem__, self.output.write, lambda _: None
            )
        return {"experts": len(jobs), "seconds": time.perf_counter() - start}

    def errors(self) -> dict[str, Any]:
        """Relative L2 errors of the layer's output against the original's."""
        hot, ids, exact = self.split.hot, self.inputs.ids, self._terms(self.nvfp4)
        coded = self._terms(self._written() | self._encoded(hot, calibrated=True))
        plain = self._terms(self._encoded(self.split.tail, calibrated=False))

        def error(hot_set: Collection[int], tail_terms: torch.Tensor) -> float:
            is_hot = torch.isin(ids, ids.new_tensor(list(hot_set)))[..., None]
            return relative_errors(torch.where(is_hot, exact, tail_terms).sum(1), self.original)[0]

        rng = torch.Generator().manual_seed(0)
        draws = (torch.randperm(len(self.nvfp4), generator=rng) for _ in range(RANDOM_HOT_SETS))
        chance = [error(draw[: len(hot)].tolist(), coded) for draw in draws]
        return {
            "all_nvfp4": error(self.nvfp4, coded),
            "hybrid": error(hot, coded),
            "hybrid_without_hessians": error(hot, plain),
            "random_hot_mean": sum(chance) / len(chance),
            "random_hot_best": min(chance),
        }

    def kernels(self) -> dict[str, Any]:
        """Each of this device's paths on the written files, against float64."""
        weights = self._weights({n: self.nvfp4[n] for n in self.split.hot}, self._written())
        layer = replace(prepare_layer(weights, self.device), options=self.options)
        x, ids, routing = self.inputs.x, self.inputs.ids.int(), self.inputs.weights
        expected = reference_moe(x, routing, ids, weights, self.options, torch.float64)

        def check() -> dict[str, Any]:
            cases = []
            for rows in sorted({min(rows, len(x)) for rows in (*ROW_COUNTS, len(x))}):
                out = hybrid_moe(x[:rows], routing[:rows], ids[:rows], layer)
                overall, worst = relative_errors(out, expected[:rows])
                cases.append({"rows": rows, "overall": overall, "worst_row": worst})
            return {"cases": cases, "against_original": relative_errors(out, self.original)[0]}

        paths = {}
        for portable in "01":
            with patch.dict(os.environ, {PORTABLE_SETTING: portable}):
                if (path := build_kernels(layer, x.dtype)) not in paths:
                    paths[path] = check()
        cases = [case for found in paths.values() for case in found["cases"]]
        passed = all(c["overall"] <= OVERALL_LIMIT and c["worst_row"] <= ROW_LIMIT for c in cases)
        return {"paths": paths, "passed": passed}

    def _written(self) -> dict[int, Sequence[Any]]:
        def matrix(tensors: Mapping[str, torch.Tensor], name: str) -> Exl3Matrix:
            slices = range(slice_count(self.spec.width))
            parts = ([tensors[tensor_name(name, n, it)] for n in slices] for it in FIELD_DTYPES)
            trellis, suh, svh = map(torch.stack, parts)
            return Exl3Matrix(trellis, suh, svh)

        files = {job.expert: self.output.path(job) for job in self.output.jobs(self.layer)}
        return {n: [matrix(load_file(it), name) for name in PROJECTIONS] for n, it in files.items()}

    def _encoded(self, ids: list[int], calibrated: bool) -> dict[int, Sequence[Any]]:
        encoder = LayerEncoder(self.work, self.layer, self.stored.__getitem__, with_gradients=False)
        encoding, slices = Trellis(self.work.plan().bits), slice_count(self.spec.width)
        jobs = [Job(self.layer, expert, tuple(Side), encoding, calibrated) for expert in ids]
        found: dict[int, Sequence[Any]] = {}
        for batch in encoder.batches(jobs):
            for job, (front, down) in encoder.encode(batch, self.device):
                both = cut_outputs(front.matrix, 2 * slices)
                found[job.expert] = both[:slices], both[slices:], cut_inputs(down.matrix, slices)
        return found

    def _weights(self, *tiers: Matrices) -> LayerWeights:
        groups = [
            Experts(tuple(tier), *map(_stack, zip(*tier.values(), strict=True)))
            for tier in tiers
            if tier
        ]
        return layer_of(self.spec.num_experts, self.spec.hidden, groups).to(self.device)

    def _terms(self, experts: Matrices) -> torch.Tensor:
        """Each route's share of the output, `[rows, top_k, hidden]`."""
        inputs, options = self.inputs, replace(self.options, no_combine=True)
        return reference_moe(inputs.x, inputs.weights, inputs.ids, self._weights(experts), options)


def measure(out: Path, layer: int, report: Path, steps: Collection[str] = STEPS) -> None:
    study = Study(out, layer)
    routed, device = study.files.stats().routed_tokens, study.device
    results: dict[str, Any] = json.loads(report.read_text()) if report.exists() else {}
    results |= {
        "layer": layer,
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "versions": versions(),
        "bits": study.work.plan().bits,
        "calibration_tokens": study.work.calibration().tokens,
        "held_out_tokens": len(study.original),
        "hot": study.split.hot,
        "uncalibrated": study.split.uncalibrated,
        "fewest_routed_tokens": min(routed[expert] for expert in study.split.tail),
    }
    for step in steps:
        results[step] = getattr(study, step)()
        print(step, json.dumps(results[step]), flush=True)
        write_json(report, results)  # so that a later failure loses nothing
    if "kernels" in steps and not results["kernels"]["passed"]:
        raise SystemExit("the kernels missed their tolerance")


def _stack(matrices: Sequence[Any]) -> Any:
    first = matrices[0]
    names = [it.name for it in fields(first) if torch.is_tensor(getattr(first, it.name))]
    return replace(first, **{n: torch.stack([getattr(it, n) for it in matrices]) for n in names})
