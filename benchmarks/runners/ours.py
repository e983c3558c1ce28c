"""This project's layer: as served, with Hopper-only code off, and in deterministic mode."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from benchmarks.cases import MODELS, PLANNED_ROWS, Case
from benchmarks.inputs import Batch
from benchmarks.runners.base import Variant
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.layer import HybridLayer, prepare_layer
from sglang_laguna.ops.moe import build_kernels, cast_output, fused_moe, hybrid_moe
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.workspace import Workspace

_PORTABLE = "LAGUNA_HYBRID_PORTABLE"


class Ours:
    portable = False

    def __init__(self, copies: Iterable[LayerWeights], cases: Sequence[Case]) -> None:
        with self._setting():
            self._layers = [prepare_layer(weights, _device(weights)) for weights in copies]
            build_kernels(self._layers[0], torch.bfloat16)

    def variants(self, case: Case) -> dict[str, Variant]:
        with self._setting():
            rows = min(case.tokens, PLANNED_ROWS)
            workspace = Workspace(self._layers, rows, MODELS[case.model].top_k)
        calls = [partial(self._call, layer, workspace) for layer in self._layers]
        return {"fused": Variant(calls, workspace.nbytes)}

    def _call(self, layer: HybridLayer, workspace: Workspace, batch: Batch) -> torch.Tensor:
        with self._setting():
            return self._run(layer, workspace, batch)

    def _run(self, layer: HybridLayer, workspace: Workspace, batch: Batch) -> torch.Tensor:
        return hybrid_moe(batch.x, batch.weights, batch.ids, layer, workspace)

    @contextmanager
    def _setting(self) -> Iterator[None]:
        """Set either way, so that the user's shell cannot put one path under the other's name."""
        before = os.environ.pop(_PORTABLE, None)
        if self.portable:
            os.environ[_PORTABLE] = "1"
        try:
            yield
        finally:
            os.environ.pop(_PORTABLE, None)
            if before is not None:
                os.environ[_PORTABLE] = before


class Portable(Ours):
    portable = True


class Deterministic(Ours):
    def _run(self, layer: HybridLayer, workspace: Workspace, batch: Batch) -> torch.Tensor:
        options = MoeOptions(deterministic=True)
        out = fused_moe(batch.x, batch.weights, batch.ids, layer, workspace, options)
        return cast_output(out, batch.x.dtype)


def _device(weights: LayerWeights) -> torch.device:
    return weights.groups[0].gate.codes.device
