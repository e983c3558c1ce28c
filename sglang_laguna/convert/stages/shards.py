"""The compacted base: one shard for each layer, and one for everything else."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from sglang_laguna.checkpoint.layouts.published.base import stock_guard
from sglang_laguna.checkpoint.layouts.published.budget import hot_expert_bytes
from sglang_laguna.checkpoint.layouts.published.tier_map import LayerPlan, TierMap
from sglang_laguna.convert.quantizers.nvfp4 import global_scale, quantize_expert
from sglang_laguna.convert.settings import PlanSettings
from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import compute_device
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import errors_at, save_tensors
from sglang_laguna.storage.tensor_file import TensorFile

_LAYER = re.compile(r"model\.layers\.([0-9]+)\.")


@dataclass(frozen=True)
class Shards:
    """Shard `n` holds layer `n`, and shard `num_layers` the embeddings and the head."""

    source: Source
    work: Work
    out: Path
    settings: PlanSettings

    @property
    def numbers(self) -> range:
        return range(self.source.spec.num_layers + 1)

    def path(self, number: int) -> Path:
        return self.out / f"model-{number + 1:05d}-of-{len(self.numbers):05d}.safetensors"

    def write(self, number: int) -> None:
        base = self.source.base
        tensors = {name: base.read(name) for name in self._unchanged[number]}
        if number in self.settings.converted_layers(self.source.spec):
            tensors |= self._experts(number)
        metadata = {"format": "pt", "conversion_id": self.work.conversion_id()}
        save_tensors(self.path(number), tensors, metadata)

    def check(self, number: int) -> None:
        path = self.path(number)
        try:
            with errors_at(path), TensorFile(path) as file:
                if file.header()[1].get("conversion_id") != self.work.conversion_id():
                    raise LagunaError("the file comes from another conversion.")
        except LagunaError as error:
            raise LagunaError(f"{error} Delete it, and it will be packed again.") from None

    def nbytes(self, number: int, hot_count: float) -> int:
        unchanged = sum(self.source.base.info(name).nbytes for name in self._unchanged[number])
        return unchanged + int(hot_count * hot_expert_bytes(self.source.spec))

    @cached_property
    def _unchanged(self) -> dict[int, list[str]]:
        """By shard, the tensors outside the experts of converted layers."""
        converted = set(self.settings.converted_layers(self.source.spec))
        names: dict[int, list[str]] = {number: [] for number in self.numbers}
        for name in self.source.base.names:
            if self.source.expert_layer(name) not in converted:
                layer = _LAYER.match(name)
                names[min(int(layer[1]), self.numbers[-1]) if layer else self.numbers[-1]].append(
                    name
                )
        return names

    def _experts(self, layer: int) -> dict[str, torch.Tensor]:
        source, split = self.source, self.work.layer(layer).split()
        plan = LayerPlan(tuple(split.hot), tuple(split.tail), self.settings.bits)
        # Laguna's loaders notice absent experts themselves, so its base stays as published.
        guard = {}
        if source.config["model_type"] != "laguna":
            guard = stock_guard(source.spec, source.flavour, TierMap("custom", {layer: plan}))
        if not source.is_nvfp4(layer):
            return guard | self._quantized(layer, split.hot)
        prefixes = tuple(f"{source.spec.experts_module(layer)}.{expert}." for expert in split.hot)
        names = (name for name in source.base.names if name.startswith(prefixes))
        return guard | {name: source.base.read(name) for name in names}

    def _quantized(self, layer: int, hot: list[int]) -> dict[str, torch.Tensor]:
        source, stats = self.source, self.work.layer(layer).stats()
        tensors: dict[str, torch.Tensor] = {}
        flavour, with_input_scales = source.flavour, source.quantizes_activations()
        for expert, stored in zip(hot, source.read_experts(layer, hot), strict=True):
            matrices = quantize_expert(DenseExpert.of(stored, compute_device()))
            activation_peak = stats.activation_peaks[expert] or max(stats.activation_peaks)
            for projection, matrix in matrices.items():
                prefix = source.spec.matrix_name(layer, expert, projection)
                tensors |= flavour.tensors(prefix, matrix)
                # Our kernels ignore this scale; engines with 4-bit activations need a real one.
                name = f"{prefix}.{flavour.input_scale}"
                peak = activation_peak if projection == "down" else stats.input_peak
                divisor = global_scale(torch.tensor(peak))
                tensors[name] = divisor if flavour.divides else 1 / divisor[0]
                if not with_input_scales:
                    del tensors[name]
        return tensors
