"""Where a model's hybrid experts live."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch

from sglang_laguna.backend.compat import Hook
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.layer import HybridLayer, prepare_layer
from sglang_laguna.ops.moe import fused_moe

Held: TypeAlias = tuple[HybridLayer, Callable[..., torch.Tensor]]  # with what computes it


class Residence:
    """On the device, for good. `Offloading` and `Balancing` are the other ways."""

    card_bytes = 0  # beyond what the layers themselves count
    cache_bytes = 0  # among those
    host_bytes = 0

    def hooks(self) -> dict[str, Hook]:
        return {}

    def share_to_read(self, placement: Placement) -> Placement:
        return placement

    def hold(
        self,
        index: int,
        weights: LayerWeights,
        placements: Mapping[int, Placement],
        device: torch.device,
    ) -> Held:
        """`placements` are those of all the layers that will be held."""
        return prepare_layer(weights, device), fused_moe

    def warming_up(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def export_metrics(self, labels: Mapping[str, object]) -> None:
        pass
