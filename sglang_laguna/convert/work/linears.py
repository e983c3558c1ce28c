"""The work folder's files for linear layers. Each lies with its nearest sparse layer's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sglang_laguna.convert.linears import Linear, nearest_sparse_layer
from sglang_laguna.convert.options import COPIED
from sglang_laguna.convert.sources.expert import SourceMatrix
from sglang_laguna.convert.work import records
from sglang_laguna.convert.work.folder import LayerWork, Work
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.models.spec import ModelSpec

_SHARED_BY = " "  # between the modules in the name of a Hessian that they share


@dataclass(frozen=True)
class _Plan:
    linears: list[dict[str, Any]]


class LinearWork:
    def __init__(self, work: Work, spec: ModelSpec) -> None:
        self._work, self._spec = work, spec

    @property
    def is_planned(self) -> bool:
        return self._work.plan().linear_bits == COPIED or self._work.linears_path.exists()

    def planned(self) -> list[Linear]:
        """Recorded, so that a host without the source knows them."""
        if self._work.plan().linear_bits == COPIED:
            return []

        def is_sound(plan: _Plan) -> bool:
            parsed = (records.parse_record(Linear, it) for it in plan.linears)
            return all(
                it and it.bits in MUL1.rates and it.codebook == self._work.plan().codebook
                for it in parsed
            )

        path, origin = self._work.linears_path, self._work.conversion_id()
        plan = records.read_record(path, _Plan, "plan", origin, is_sound)
        return [Linear(**fields) for fields in plan.linears]

    def write_plan(self, linears: Iterable[Linear]) -> None:
        plan = _Plan(list(map(vars, linears)))
        records.write_record(self._work.linears_path, plan, self._work.conversion_id())

    def layers_without_hessians(self, linears: Iterable[Linear]) -> dict[int, list[Linear]]:
        missing: dict[int, list[Linear]] = {}
        for linear in linears:
            if not self._hessians_path(linear.layer).exists():
                missing.setdefault(linear.layer, []).append(linear)
        return missing

    def hessians(self, layer: int) -> dict[str, torch.Tensor]:
        """By module. One that calibration never ran has none."""
        origin = self._work.calibration_id()
        saved = records.read_tensors(self._hessians_path(layer), "calibrate", origin)
        return {module: saved[names] for names in saved for module in names.split(_SHARED_BY)}

    def write_hessians(self, layer: int, hessians: Mapping[tuple[str, ...], torch.Tensor]) -> None:
        tensors = {_SHARED_BY.join(modules): hessian for modules, hessian in hessians.items()}
        records.write_tensors(self._hessians_path(layer), tensors, self._work.calibration_id())

    def weights_path(self, layer: int) -> Path:
        return self._files(layer).folder / f"linears-{layer:02d}-weights.safetensors"

    def weights(self, layer: int) -> dict[str, SourceMatrix]:
        return records.read_matrices(self.weights_path(layer), self._work.conversion_id())

    def write_weights(self, layer: int, weights: Mapping[str, SourceMatrix]) -> None:
        records.write_matrices(self.weights_path(layer), weights, self._work.conversion_id())

    def _files(self, layer: int) -> LayerWork:
        return self._work.layer(nearest_sparse_layer(self._spec, layer))

    def _hessians_path(self, layer: int) -> Path:
        return self._files(layer).folder / f"linears-{layer:02d}-hessians.safetensors"
