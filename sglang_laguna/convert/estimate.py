"""What a conversion will take, before it starts: the result's size, disk space and time."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch

from sglang_laguna.checkpoint.layouts.published.budget import hot_expert_bytes, tail_expert_bytes
from sglang_laguna.checkpoint.layouts.published.tail import slice_count
from sglang_laguna.convert.devices import compute_devices
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.request import Conversion
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages.backward import layers_without_gradients
from sglang_laguna.convert.stages.calibrate import pending_layers
from sglang_laguna.convert.stages.plan_rates import layer_weights
from sglang_laguna.convert.stages.plan_tiers import hot_total
from sglang_laguna.convert.work.disk import in_gib
from sglang_laguna.formats.encodings import NVFP4
from sglang_laguna.models.spec import PROJECTIONS

# Measured on one H100 and on one core of an AMD EPYC; the two slower CPU forms by their search.
_SECONDS_A_WEIGHT = {"cuda": 0.065e-6, "avx512_vbmi": 2.3e-6, "avx2": 4.2e-6, "plain": 50e-6}
_OPERATIONS_A_SECOND = {"cuda": 30e12, "cpu": 80e9}
_BACKWARD_PASSES = 4.5  # against one forward pass, with the sensitivities


class Estimate:
    """Without `source`, its weights are taken as 16-bit, and those outside the experts as none."""

    def __init__(self, run: Conversion, source: Source | None, tokens: int) -> None:
        self._run, self._source, self._tokens = run, source, tokens
        spec, settings = run.spec, run.settings
        self._stored = dict.fromkeys(spec.sparse_layers, 2 * layer_weights(spec))
        self._others = 0
        if source:
            self._stored = source.expert_bytes()
            self._others = source.nbytes(source.base.names) - sum(self._stored.values())
        self._kept = sum(self._stored[layer] for layer in settings.keep_layers)
        self._hot_layers = len(settings.hot_layers) * spec.num_experts * hot_expert_bytes(spec)

    def summary(self) -> str:
        experts = self._kept + self._hot_layers + sum(self._split_bytes())
        size = f"The routed experts will take {in_gib(experts)}"
        if self._source:
            size += f", and the whole model {in_gib(experts + self._others)}"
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
        return f"{size}. This run needs up to {disk} of disk{rest}, and roughly {time} on {where}."

    def disk_needs(self) -> list[tuple[Path, int]]:
        run, spec, needs = self._run, self._run.spec, []
        if pending := self._uncalibrated():
            streams = spec.text_config.get("hc_mult") or spec.text_config.get("hc_count") or 1
            # The next file of states is written before the last one goes.
            states = 4 * self._tokens * spec.hidden * streams
            inputs = self._tokens * (2 * spec.hidden + 6 * spec.top_k)
            if run.settings.bpw:  # inputs and gradients take the place of each layer's states
                each = max(states, inputs + 2 * self._tokens * spec.hidden)
                scratch = 3 * states + (spec.num_layers - min(pending)) * each
            else:
                scratch = 2 * states + len(set(pending) & set(run.layers_with_inputs)) * inputs
            needs.append((run.work.folder, scratch))
        if run.request.stage == Stage.PLAN:
            copied = (n for n in run.split_layers if not run.work.layer(n).weights_path.exists())
            needs.append(
                (
                    run.work.folder,
                    int(self._tail_share() * sum(map(self._stored.__getitem__, copied))),
                )
            )
        if Stage.ENCODE in run.stages:
            needs.append((run.output.encoded_folder, int(self._unencoded()[1])))
        if Stage.PACK in run.stages:
            hot, tail = self._split_bytes()
            shards = (
                self._others + self._kept + self._hot_layers + hot + tail * bool(run.settings.bpw)
            )
            written = _size(run.out.glob("*.safetensors"))
            share = len(run.chosen) / len(spec.sparse_layers)
            needs.append((run.out, int(max(0, min(shards * share, shards - written)))))
        return needs

    def _split_bytes(self) -> tuple[float, float]:
        """Of the hot and of the tail experts in all the split layers."""
        spec, settings = self._run.spec, self._run.settings
        experts = len(settings.split_layers(spec)) * spec.num_experts
        if not settings.bpw:
            hot = hot_total(spec, settings, self._kept if self._source else 0)
            tail = tail_expert_bytes(spec, settings.bits, slice_count(spec.width))
            return hot * hot_expert_bytes(spec), (experts - hot) * tail
        # Which of them stay hot is not known before the plan, and changes nothing in the sum.
        budget = settings.bpw / 8 * layer_weights(spec) * len(spec.sparse_layers)
        most = sum(self._stored[layer] for layer in settings.split_layers(spec))
        vectors = experts * len(PROJECTIONS) * 2 * (spec.hidden + spec.padded_width)
        return 0, max(0, min(budget - self._kept - self._hot_layers, most)) + vectors

    def _tail_share(self) -> float:
        spec = self._run.spec
        weights = len(self._run.settings.split_layers(spec)) * layer_weights(spec)
        return 1 - min(1, self._split_bytes()[0] * 8 / NVFP4.bits / max(weights, 1))

    def _unencoded(self) -> tuple[float, float]:
        """The experts that this run has to encode, and their bytes."""
        run, spec = self._run, self._run.spec
        is_current = run.work.plan_path.exists() and run.work.plan() == run.settings
        experts = nbytes = 0.0
        for layer in run.split_layers:
            if is_current and run.work.layer(layer).split_path.exists():
                jobs = run.output.pending(layer)
                experts += sum(job.matrices for job in jobs) / len(PROJECTIONS)
                nbytes += sum(job.nbytes(spec) for job in jobs)
            else:
                experts += spec.num_experts * self._tail_share()
                nbytes += self._split_bytes()[1] / len(run.settings.split_layers(spec))
        return experts, nbytes

    def _uncalibrated(self) -> list[int]:
        run = self._run
        if Stage.CALIBRATE not in run.stages:
            return []
        if run.settings.bpw:
            return layers_without_gradients(run.work, run.calibrated_layers)
        return pending_layers(run.work, run.calibrated_layers, run.layers_with_inputs)

    def _seconds(self) -> float:
        run, spec, devices = self._run, self._run.spec, compute_devices()
        expert = layer_weights(spec) / spec.num_experts
        # Attention's projections come to about four squares of the hidden size.
        operations = 2 * self._tokens * (spec.top_k * expert + 4 * spec.hidden**2)
        operations *= len(self._uncalibrated()) * (_BACKWARD_PASSES if run.settings.bpw else 1)
        weights = self._unencoded()[0] * expert if Stage.ENCODE in run.stages else 0
        calibrating = operations / _OPERATIONS_A_SECOND[devices[0].type]
        if devices[0].type == "cuda":
            return calibrating + weights * _SECONDS_A_WEIGHT["cuda"] / len(devices)
        features = torch.cpu.get_capabilities()
        form = next((name for name in _SECONDS_A_WEIGHT if features.get(name)), "plain")
        return (calibrating + weights * _SECONDS_A_WEIGHT[form]) / torch.get_num_threads()


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _duration(seconds: float) -> str:
    if seconds > 90 * 60:
        return f"{seconds / 3600:.1f} hours"
    return _counted(max(1, round(seconds / 60)), "minute")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
