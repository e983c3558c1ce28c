"""Stage 1: run the source on text, and keep each layer's inputs, routes and saliency."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import torch

from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.sources.routed import RoutedExperts
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.work.folder import (
    LayerStats,
    RoutedInputs,
    Work,
)
from sglang_laguna.errors import LagunaError
from sglang_laguna.progress import progress


class RecordingExperts(RoutedExperts):
    def __init__(self, model: StreamedModel, source: Source, layer: int) -> None:
        super().__init__(source.dense_experts(layer, model.device, model.dtype))
        self._calls: list[tuple[torch.Tensor, ...]] = []
        self._peaks = torch.zeros(len(self.experts), device=model.device)
        self._saliency = torch.zeros_like(self._peaks, dtype=torch.float64)
        self.gradients: list[torch.Tensor] = []

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        seen = x.detach().bfloat16(), ids.short(), weights.detach().float()
        self._calls.append(tuple(tensor.cpu() for tensor in seen))
        out = super().forward(x, ids, weights)
        if out.requires_grad:
            gradients = self.gradients
            out.register_hook(lambda gradient: gradients.append(gradient.bfloat16().cpu()))
        return out

    def observe(self, expert: int, activation: torch.Tensor, terms: torch.Tensor) -> None:
        self._saliency[expert] += terms.norm(dim=1).double().square().sum()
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
    model = StreamedModel(source, rows, compute_device())
    start, hidden = latest_states(work, min(pending), rows) or (0, model.embed())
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
                work.write_rows(work.state_path(index + 1), hidden)
            work.state_path(index).unlink(missing_ok=True)
            bar.update()


def record_layer(
    model: StreamedModel, source: Source, hidden: list[torch.Tensor], index: int
) -> tuple[RoutedInputs, LayerStats]:
    recorder = RecordingExperts(model, source, index)
    model.advance(hidden, index, recorder)
    return recorder.results()


def latest_states(
    work: Work, first: int, rows: list[torch.Tensor]
) -> tuple[int, list[torch.Tensor]] | None:
    """The latest saved hidden states that have not passed layer `first`."""
    for layer in range(first, 0, -1):
        with suppress(LagunaError, FileNotFoundError):  # absent, foreign or just deleted
            return layer, work.read_rows(work.state_path(layer), rows)
    return None
