"""Our weights in the shapes that the peers load."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from sglang_laguna.formats.experts import LayerWeights


def modelopt_stacks(weights: LayerWeights) -> dict[str, dict[str, torch.Tensor]]:
    """The hot experts under ModelOpt's names: gate above up as `w13`, and down as `w2`."""
    gate, up, down = weights.groups[0].matrices
    scales = torch.cat([gate.scales.view(torch.uint8), up.scales.view(torch.uint8)], dim=1)
    return {
        "w13": {
            "weight": torch.cat([gate.codes, up.codes], dim=1),
            "weight_scale": scales.view(torch.float8_e4m3fn),
            "weight_scale_2": gate.multiplier,
        },
        "w2": {
            "weight": down.codes,
            "weight_scale": down.scales,
            "weight_scale_2": down.multiplier,
        },
    }


def hot_slots(weights: LayerWeights, missing: int) -> torch.Tensor:
    """For each expert id, its place among the hot experts, or `missing`."""
    slots = slot_list(weights.groups[0].ids, weights.num_experts, missing)
    return torch.tensor(slots, dtype=torch.int32, device=weights.groups[0].up.codes.device)


def slot_list(ids: Sequence[int], num_experts: int, missing: int) -> list[int]:
    places = {expert: slot for slot, expert in enumerate(ids)}
    return [places.get(expert, missing) for expert in range(num_experts)]


def look_up(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`table[ids]` in one launch; indexing would first widen int32 ids in another."""
    return table.index_select(0, ids.flatten()).view(len(ids), -1)
