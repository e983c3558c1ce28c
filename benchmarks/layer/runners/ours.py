"""This project's layer: as served, with Hopper-only code off, with int8, and deterministic."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from benchmarks.layer.cases import MODELS, PLANNED_ROWS, Case
from benchmarks.layer.runners.base import Variant
from sglang_laguna.bench.workload import Batch
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops import cuda, moe
from sglang_laguna.ops.layer import HybridLayer, prepare_layer
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.settings import ACTIVATIONS_SETTING, PORTABLE_SETTING
from sglang_laguna.ops.workspace import Workspace


class Ours:
    portable, int8 = False, False

    def __init__(self, copies: Iterable[LayerWeights], cases: Sequence[Case]) -> None:
        # A server's library has only its own encodings, and one with more of them is slower.
        self._libraries: dict[torch.device, list[cuda.Kernels]] = {}
        with self._setting():
            before = torch.cuda.memory_allocated()
            self._layers = [
                prepare_layer(each, each.groups[0].tensors[0].device) for each in copies
            ]
            moe.build_kernels(self._layers[0], torch.bfloat16)
        # The allocator's count, which no table or leftover copy escapes.
        allocated = (torch.cuda.memory_allocated() - before) // len(self._layers)
        self._resident_bytes = max(allocated, self._layers[0].nbytes)

    def variants(self, case: Case) -> dict[str, Variant]:
        rows, top_k = min(case.tokens, PLANNED_ROWS), MODELS[case.model].top_k
        with self._setting():
            if self.int8 and not moe.uses_int8(self._layers[0], rows, top_k):
                return {}
            workspace = Workspace(self._layers, rows, top_k)
        calls = [partial(self._call, layer, workspace) for layer in self._layers]
        return {"fused": Variant(calls, workspace.nbytes, self._resident_bytes)}

    def _call(self, layer: HybridLayer, workspace: Workspace, batch: Batch) -> torch.Tensor:
        with self._setting():
            return self._run(layer, workspace, batch)

    def _run(self, layer: HybridLayer, workspace: Workspace, batch: Batch) -> torch.Tensor:
        return moe.hybrid_moe(batch.x, batch.weights, batch.ids, layer, workspace)

    @contextmanager
    def _setting(self) -> Iterator[None]:
        """Set either way, so that the user's shell cannot put one path under another's name."""
        settings = {
            PORTABLE_SETTING: "1" if self.portable else "0",
            ACTIVATIONS_SETTING: "int8" if self.int8 else "fp16",
        }
        with patch.dict(os.environ, settings), patch.object(cuda, "_loaded", self._libraries):
            yield


class Portable(Ours):
    portable = True


class PortableSmall(Portable):
    """The shapes for a card with 100 KB of shared memory a multiprocessor."""

    def __init__(self, copies: Iterable[LayerWeights], cases: Sequence[Case]) -> None:
        super().__init__(copies, cases)
        for loaded in self._libraries.values():
            loaded[0] = replace(loaded[0], card=replace(loaded[0].card, shared_bytes=100 << 10))


class Int8(Ours):
    int8 = True


class PortableInt8(Ours):
    portable, int8 = True, True


class Deterministic(Ours):
    def _run(self, layer: HybridLayer, workspace: Workspace, batch: Batch) -> torch.Tensor:
        options = MoeOptions(deterministic=True)
        out = moe.fused_moe(batch.x, batch.weights, batch.ids, layer, workspace, options)
        return moe.cast_output(out, batch.x.dtype)
