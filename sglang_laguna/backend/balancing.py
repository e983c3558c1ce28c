"""A worker under `--enable-eplb`. SGLang chooses each new placement, and sends the bytes."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.eplb.expert_location_updater import update_expert_weights_single_layer

from sglang_laguna.backend import NAME, compat
from sglang_laguna.backend.compat import Hook, Original
from sglang_laguna.backend.residence import Held, Residence
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.residency.movable import movable_layer
from sglang_laguna.ops.residency.rows import ExpertRows

logger = logging.getLogger(__name__)


class Balancing(Residence):
    """To SGLang's balancer, it is both the model and its updater. Kept layers do not move."""

    def __init__(self) -> None:
        self.routed_experts_weights_of_layer: dict[int, ExpertRows] = {}

    def hooks(self) -> dict[str, Hook]:
        return {compat.BUILD_BALANCER: self._build_balancer}

    def share_to_read(self, placement: Placement) -> Placement:
        """Any expert may come here, and then needs its vectors and its entries in the tables."""
        return replace(placement, ep_rank=0, ep_size=1, slots=None)

    def hold(
        self,
        index: int,
        weights: LayerWeights,
        placements: Mapping[int, Placement],
        device: torch.device,
    ) -> Held:
        layers, experts = self.routed_experts_weights_of_layer, movable_layer(weights, device)
        layers[index] = ExpertRows(experts, placements[index].experts(weights.num_experts))
        if len(layers) == len(placements):
            sizes = [layer.rows.nbytes for layer in layers.values()]
            self._arrivals = torch.empty(max(sizes), dtype=torch.uint8, device=device)
            self.card_bytes = sum(sizes) + self._arrivals.nbytes
        return experts.layer, layers[index].fused_moe

    def update(
        self,
        layers: Mapping[int, ExpertRows],
        new: Any,
        update_layer_ids: Sequence[int],
        nnodes: int,
        rank: int,
        use_flat_topology: bool = False,
    ) -> dict[int, list[int]]:
        """Returns the experts that were lost, as SGLang's updater does under elastic EP."""
        old = get_global_expert_location_metadata()
        moves = {
            index: [it.physical_to_logical_map_cpu[index].tolist() for it in (old, new)]
            for index in update_layer_ids
        }
        for index, (before, after) in moves.items():
            # Every rank has the same two placements, so all of them refuse or none does.
            if len(after) != len(before) or set(after) != set(before):
                logger.warning(
                    "%s: the old placement stays, since the new one does not give each of "
                    "layer %d's experts a slot.",
                    NAME,
                    index,
                )
                return {}
        for index, (before, after) in moves.items():
            rows = layers[index].rows
            update_expert_weights_single_layer(
                routed_experts_weights=[rows],
                temp_buffers=[self._arrivals[: rows.numel()].view_as(rows)],
                old_physical_to_logical_map=before,
                new_physical_to_logical_map=after,
                num_local_physical_experts=len(rows),
                num_gpu_per_node=old.ep_size // nnodes,
                rank=rank,
                world_size=old.ep_size,
            )
            layers[index].hold(after[rank * len(rows) : (rank + 1) * len(rows)])
        old.update(new, update_layer_ids=update_layer_ids)
        moved = sum(a != b for move in moves.values() for a, b in zip(*move, strict=True))
        logger.info("%s: %d slots of %d layers have new experts", NAME, moved, len(moves))
        return {}

    def _build_balancer(self, original: Original, balancer: Any, **given: Any) -> None:
        ours = dict.fromkeys(("get_model", "get_expert_location_updater"), lambda: self)
        original(balancer, **given | ours)
