"""Scratch memory for the CUDA path."""

from __future__ import annotations

from collections.abc import Sequence

from sglang_laguna.ops.layer import HybridLayer


class Workspace:
    """Scratch that serves all `layers` on one stream. Larger batches than `max_rows` still work."""

    def __init__(self, layers: Sequence[HybridLayer], max_rows: int, top_k: int) -> None:
        self.nbytes = 0
