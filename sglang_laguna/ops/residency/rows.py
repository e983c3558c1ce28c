"""A layer whose experts change ranks while it serves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.moe import fused_moe
from sglang_laguna.ops.options import PLAIN, MoeOptions, Padding
from sglang_laguna.ops.residency.movable import MovableLayer
from sglang_laguna.ops.workspace import Workspace


class ExpertRows:
    """Each of a rank's slots is a row, which has room for any of the layer's experts.

    The tables cover all of those, so nothing that a CUDA graph has captured depends on the ones
    that are here.
    """

    def __init__(self, experts: MovableLayer, held: Sequence[int]) -> None:
        self._experts, device = experts, experts.layer.device
        self.rows = torch.zeros(len(held), max(experts.sizes), dtype=torch.uint8, device=device)
        for row, expert in zip(self.rows, held, strict=True):
            experts.write(expert, row[: experts.sizes[expert]])
        experts.drop_contents()
        # The last is for the id -1, of a route to another rank.
        self._held = torch.full((len(held) + 1,), -1, dtype=torch.int32, device=device)
        self.hold(held)

    def hold(self, held: Sequence[int]) -> None:
        """Say which expert's bytes each row now has."""
        addresses = [0] * len(self._experts.sizes)
        for row, expert in zip(self.rows, held, strict=True):
            addresses[expert] = row.data_ptr()
        self._experts.point(addresses)
        self._held[:-1] = self._held.new_tensor(held)

    def fused_moe(
        self,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        layer: HybridLayer,
        workspace: Workspace | None = None,
        options: MoeOptions = PLAIN,
        padding: Padding | None = None,
    ) -> torch.Tensor:
        """`topk_ids` name rows."""
        slots = len(self.rows)
        ids = self._held[topk_ids.clamp(-1, slots)]
        options = replace(options, ep_size=options.ep_size * slots / layer.num_experts)
        current = self._experts.current()
        return fused_moe(x, topk_weights, ids, current, workspace, options, padding)
