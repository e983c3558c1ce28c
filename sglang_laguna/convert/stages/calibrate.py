"""Stage 1: run the source on text, and keep each layer's inputs, routes and saliency."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import torch

from sglang_laguna.convert.progress import progress
from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import RoutedExperts, StreamedModel, compute_device
from sglang_laguna.convert.work.folder import (
    LayerStats,
    RoutedInputs,
    Work,
    read_tensors,
    write_tensors,
)
from sglang_laguna.errors import LagunaError


class RecordingExperts(RoutedExperts):
    def __init__(self, experts: list[DenseExpert]) -> None:
        super().__init__(experts)
        self._calls: list[tuple[torch.Tensor, ...]] = []
        self._saliency = experts[0].gate.new_zeros(len(experts), dtype=torch.float64)
        self._peaks = experts[0].gate.new_zeros(len(experts))

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self._calls.append((x.bfloat16().cpu(), ids.short().cpu(), weights.float().cpu()))
        return super().forward(x, ids, weights)

    def observe(self, expert: int, activation: torch.Tensor, terms: torch.Tensor) -> None:
        self._saliency[expert] += terms.double().square().sum()
        self._peaks[expert] = torch.maximum(self._peaks[expert], activation.abs().max())

    def results(self) -> tuple[RoutedInputs, LayerStats]:
        inputs = RoutedInputs(*map(torch.cat, zip(*self._calls, strict=True)))
        counts = inputs.ids.flatten().long().bincount(minlength=len(self.experts))
        peak = inputs.x.abs().max().item()
        return inputs, LayerStats(
            self._saliency.tolist(), counts.tolist(), peak, self._peaks.tolist()
        )


def pending_layers(work: Work, layers: Collection[int], with_inputs: Collection[int]) -> list[int]:
    return [
        layer
        for layer in layers
        if not work.layer(layer).stats_path.exists()
        or (layer in with_inputs and not work.layer(layer).inputs_path.exists())
    ]


def calibrate(
    source: Source,
    work: Work,
    rows: list[torch.Tensor],
    layers: Collection[int],
    with_inputs: Collection[int],
) -> None:
    """Record the statistics of `layers`, and the inputs of those that are in `with_inputs`."""
    pending = pending_layers(work, layers, with_inputs)
    if not pending:
        return
    model = StreamedModel(source, compute_device())
    start, hidden = _resume(work, min(pending), rows) or (0, model.embed(rows))
    with progress("calibrate", max(pending) + 1, "layer", done=start) as bar:
        for index in range(start, max(pending) + 1):
            if index in pending:
                inputs, stats = record_layer(model, source, hidden, index)
                if index in with_inputs:
                    work.layer(index).write_inputs(inputs)
                work.layer(index).write_stats(stats)
            else:
                model.advance(hidden, index)
            if index + 1 < source.spec.num_layers:
                state = {"hidden": torch.cat(hidden)}
                write_tensors(work.state_path(index + 1), state, work.calibration_id())
            work.state_path(index).unlink(missing_ok=True)
            bar.update()


def record_layer(
    model: StreamedModel, source: Source, hidden: list[torch.Tensor], index: int
) -> tuple[RoutedInputs, LayerStats]:
    recorder = RecordingExperts(source.dense_experts(index, model.device))
    model.advance(hidden, index, recorder)
    return recorder.results()


def _resume(
    work: Work, first: int, rows: list[torch.Tensor]
) -> tuple[int, list[torch.Tensor]] | None:
    """The latest saved hidden states that have not passed layer `first`."""
    for layer in range(first, 0, -1):
        with suppress(LagunaError, FileNotFoundError):  # absent, foreign or just deleted
            state = read_tensors(work.state_path(layer), "calibrate", work.calibration_id())
            return layer, list(state["hidden"].split([len(row) for row in rows]))
    return None
