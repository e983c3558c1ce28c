"""Scratch memory for the CUDA path."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.cuda import kernels_for
from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.schedule import Problem, largest_batches, most_pass_rows


class Workspace:
    """Scratch that serves all `layers` on one stream, and never moves.

    A batch of more than `max_rows` rows runs in several passes.
    Batches with a `Padding` need `padded`.
    """

    def __init__(
        self, layers: Sequence[HybridLayer], max_rows: int, top_k: int, *, padded: bool = False
    ) -> None:
        devices = {layer.device for layer in layers}
        if len(devices) > 1:
            raise LagunaError("The layers of one workspace must be on one device.")
        if max_rows < 0 or top_k < 1:
            raise LagunaError(f"A workspace cannot serve {max_rows} rows of {top_k} routes.")
        self.pass_rows = max(1, min(max_rows, most_pass_rows(top_k)))
        packed = [layer for layer in layers if layer.is_packed]
        size = max(
            (_most_bytes(layer, self.pass_rows, top_k, padded) for layer in packed), default=0
        )
        self.scratch = torch.empty(size, dtype=torch.uint8, device=next(iter(devices), "cpu"))

    @property
    def nbytes(self) -> int:
        return self.scratch.nbytes


def _most_bytes(layer: HybridLayer, max_rows: int, top_k: int, padded: bool) -> int:
    kernels = kernels_for(layer)
    batches = largest_batches(Problem.of(layer, max_rows, top_k, padded=padded))
    return max(kernels.workspace_bytes(layer, schedule, rows, top_k) for rows, schedule in batches)
