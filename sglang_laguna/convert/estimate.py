"""What a conversion will take, before it starts: the result's size, disk space and time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from sglang_laguna.checkpoint.float4 import hot_expert_bytes
from sglang_laguna.convert.devices import compute_devices
from sglang_laguna.convert.jobs import Job
from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.options import COPIED, Stage
from sglang_laguna.convert.request import Conversion
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages.plan_rates import layer_weights
from sglang_laguna.convert.work.disk import in_gib
from sglang_laguna.formats.encodings import NVFP4

# Measured on one H200 and on one core of an AMD EPYC; the two slower CPU forms by their search.
_SECONDS_A_WEIGHT = {"cuda": 0.03e-6, "avx512_vbmi": 2.3e-6, "avx2": 4.2e-6, "plain": 50e-6}
_OPERATIONS_A_SECOND = {"cuda": 30e12, "cpu": 80e9}


class Estimate:
    """Without `source`, its weights are taken as 16-bit, and those outside the experts as none."""

    def __init__(self, run: Conversion, source: Source | None, tokens: int) -> None:
        self._run, self._source, self._tokens = run, source, tokens
        spec, settings = run.spec, run.settings
        self._stored = dict.fromkeys(spec.sparse_layers, 2 * layer_weights(spec))
        self._others = 0  # what is copied
        # Of the whole model, and of this run.
        has_headers = source or not run.needs_source
        self._linears, self._chosen = (run.linears, run.chosen_linears) if has_headers else ([], [])
        if source:
            self._stored = source.expert_bytes()
            replaced = [name for it in self._linears for name in it.replaced(source.base)]
            drafts = sum(stored.info.nbytes for stored in source.unlisted_drafts.values())
            self._others = source.nbytes(source.base.names) + drafts - source.nbytes(replaced)
            self._others -= sum(self._stored.values())
        self._kept = sum(self._stored[layer] for layer in settings.keep_layers)
        self._hot_layers = len(settings.hot_layers) * spec.num_experts * hot_expert_bytes(spec)

    def summary(self) -> str:
        experts = self._kept + self._hot_layers + sum(self._split_bytes())
        size = f"The routed experts will take {in_gib(experts)}"
        if linears := _encoded_bytes(self._linears):
            size += f", {len(self._linears)} linear layers {in_gib(linears)}"
        if self._source:
            size += f", and the whole model {in_gib(experts + linears + self._others)}"
        devices = compute_devices()
        cores = _counted(torch.get_num_threads(), "core")
        where = _counted(len(devices), "GPU") if devices[0].type == "cuda" else cores
        disk = in_gib(sum(nbytes for _, nbytes in self.disk_needs()))
        rest = (
            ""
            if self._source or not self._run.needs_source
            else ", besides the download and the weights outside the experts"
        )
        time = _duration(self._seconds())
        text = f"{size}. This run needs up to {disk} of disk{rest}, and roughly {time} on {where}."
        if rest and self._run.settings.linear_bits != COPIED:
            text += " The linear layers are counted once the weights are here."
        return text

    def disk_needs(self) -> list[tuple[Path, int]]:
        run, spec, recipe = self._run, self._run.spec, self._run.recipe
        streams = spec.text_config.get("hc_mult") or spec.text_config.get("hc_count") or 1
        states, scratch = 4 * self._tokens * spec.hidden * streams, 0
        if self._uncalibrated():
            inputs = self._tokens * (2 * spec.hidden + 6 * spec.top_k)
            scratch += recipe.scratch_bytes(states, inputs, self._tokens)
        if unwatched := self._without_hessians():
            # In one block, linears with equally many inputs mostly read the same ones.
            hessians = {(it.module.rpartition(".")[0], it.inputs) for it in unwatched}
            scratch += sum(4 * inputs**2 for _, inputs in hessians) + 2 * states * (not scratch)
        if run.request.stage == Stage.PLAN:
            copied = (n for n in recipe.split_layers if not run.work.layer(n).weights_path.exists())
            scratch += int(self._tail_share() * sum(map(self._stored.__getitem__, copied)))
            scratch += sum(2 * linear.job.weights for linear in self._chosen)
        needs = [(run.work.folder, scratch + _encoded_bytes(self._unencoded_linears()))]
        if Stage.ENCODE in run.stages:
            needs.append((recipe.output.encoded_folder, int(self._unencoded()[1])))
        if Stage.PACK in run.stages:
            hot, tail = self._split_bytes()
            shards = self._others + _encoded_bytes(self._linears) + self._kept + self._hot_layers
            total = shards + hot + tail * recipe.tail_is_in_shards
            written = _size(run.out.glob("*.safetensors"))
            share = len(recipe.chosen) / len(spec.sparse_layers)
            needs.append((run.out, int(max(0, min(total * share, total - written)))))
        return needs

    def _split_bytes(self) -> tuple[float, float]:
        kept = self._kept if self._source else 0  # taken as 16-bit, they might not fit the budget
        return self._run.recipe.split_bytes(self._stored, kept, self._hot_layers)

    def _tail_share(self) -> float:
        spec = self._run.spec
        weights = len(self._run.settings.split_layers(spec)) * layer_weights(spec)
        return 1 - min(1, self._split_bytes()[0] * 8 / NVFP4.bits / max(weights, 1))

    def _unencoded(self) -> tuple[float, float]:
        """The experts that this run has to encode, and their bytes."""
        run, spec = self._run, self._run.spec
        # The linears' rate has no bearing on the experts'.
        is_current = run.work.plan_path.exists() and run.settings == replace(
            run.work.plan(), linear_bits=run.settings.linear_bits
        )
        experts = nbytes = 0.0
        for layer in run.recipe.split_layers:
            if is_current and run.work.layer(layer).split_path.exists():
                jobs = run.recipe.output.pending(run.recipe.output.expert_jobs(layer))
                experts += sum(len(job.matrices) for job in jobs) / len(spec.projections)
                nbytes += sum(job.nbytes for job in jobs)
            else:
                experts += spec.num_experts * self._tail_share()
                nbytes += self._split_bytes()[1] / len(run.settings.split_layers(spec))
        return experts, nbytes

    def _unencoded_linears(self) -> list[Job]:
        chosen = self._chosen if Stage.ENCODE in self._run.stages else []
        return self._run.recipe.output.pending(linear.job for linear in chosen)

    def _uncalibrated(self) -> list[int]:
        return self._run.recipe.uncalibrated() if Stage.CALIBRATE in self._run.stages else []

    def _without_hessians(self) -> list[Linear]:
        if Stage.CALIBRATE not in self._run.stages:
            return []
        by_layer = self._run.recipe.output.linear_files.layers_without_hessians(self._chosen)
        return [linear for linears in by_layer.values() for linear in linears]

    def _seconds(self) -> float:
        run, spec, devices = self._run, self._run.spec, compute_devices()
        expert = layer_weights(spec) / spec.num_experts
        watched = {linear.layer for linear in self._without_hessians()}
        passes = len(self._uncalibrated()) * run.recipe.passes or len(watched)
        # Attention's projections come to about four squares of the hidden size.
        operations = 2 * self._tokens * (spec.top_k * expert + 4 * spec.hidden**2) * passes
        weights = self._unencoded()[0] * expert if Stage.ENCODE in run.stages else 0
        weights += sum(linear.weights for linear in self._unencoded_linears())
        calibrating = operations / _OPERATIONS_A_SECOND[devices[0].type]
        if devices[0].type == "cuda":
            return calibrating + weights * _SECONDS_A_WEIGHT["cuda"] / len(devices)
        features = torch.cpu.get_capabilities()
        form = next((name for name in _SECONDS_A_WEIGHT if features.get(name)), "plain")
        return (calibrating + weights * _SECONDS_A_WEIGHT[form]) / torch.get_num_threads()


def _encoded_bytes(linears: Iterable[Linear | Job]) -> int:
    return sum(linear.nbytes for linear in linears)


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _duration(seconds: float) -> str:
    if seconds > 90 * 60:
        return f"{seconds / 3600:.1f} hours"
    return _counted(max(1, round(seconds / 60)), "minute")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
