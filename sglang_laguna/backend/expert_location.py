"""SGLang's expert locations: a fixed placement with replicas, and the recorder that plans one."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.eplb.expert_location import (
    ModelConfigForExpertLocation,
    get_global_expert_location_metadata,
)
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.runtime_context import get_exec

from sglang_laguna.backend import compat
from sglang_laguna.backend.compat import Original
from sglang_laguna.checkpoint.placement import with_replicas
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec


class ExpertLocations:
    """Stands in for what the classes of Laguna, Granite, Mixtral and OLMoE lack."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._class_lacks_them = False

    def describe_model(self, original: Original, model_config: Any) -> Any:
        if (described := original(model_config)) is not None:
            return described
        self._class_lacks_them = True
        return ModelConfigForExpertLocation(self._spec.num_layers, self._spec.num_experts)

    def check_map(
        self, original: Original, model_config: Any, physical_to_logical_map: Any, **kwargs: Any
    ) -> Any:
        """Before SGLang reads it, since its own errors do not name the flag."""
        for layer_id in self._spec.sparse_layers:
            _checked_slots(physical_to_logical_map, layer_id, self._spec.num_experts)
        return original(model_config, physical_to_logical_map, **kwargs)

    def name_layers_to_recorder(self, runner: Any) -> None:
        """Such a class does not say which layer is routing. A draft's routes are not counted."""
        if not (self._class_lacks_them and get_exec().moe.expert_distribution_recorder_mode):
            return
        recorder = get_global_expert_distribution_recorder()
        for topk in (module for module in runner.model.modules() if isinstance(module, TopK)):
            scope = partial(recorder.with_current_layer, topk.layer_id)
            if runner.is_draft_worker:
                scope = recorder.disable_this_region
            compat.call_within(topk, scope)


def placed_experts(layer_id: int, num_experts: int) -> tuple[int, ...]:
    """The expert in each slot of all EP ranks, in a layer of the target model."""
    table = get_global_expert_location_metadata().physical_to_logical_map_cpu
    return _checked_slots(table, layer_id, num_experts)


def _checked_slots(table: Any, layer_id: int, num_experts: int) -> tuple[int, ...]:
    slots = tuple(torch.as_tensor(table[layer_id]).tolist()) if layer_id < len(table) else ()
    wanted = num_experts + get_exec().moe.ep_num_redundant_experts
    # SGLang would route a missing expert's tokens to another.
    if len(slots) != wanted:
        raise LagunaError(
            f"--init-expert-location gives layer {layer_id} {len(slots)} slots, but its "
            f"{num_experts} experts and --ep-num-redundant-experts make {wanted}."
        )
    if strays := set(slots).symmetric_difference(range(num_experts)):
        raise LagunaError(
            f"--init-expert-location must give each of layer {layer_id}'s {num_experts} experts "
            f"a slot, and name no others; see expert {min(strays)}."
        )
    return slots


def slots_of(layer: Any, num_experts: int) -> tuple[int, ...]:
    """The same for a `FusedMoE`. A draft's router ignores the placement, and any spare slots."""
    if layer.uses_expert_location:
        return placed_experts(layer.layer_id, num_experts)
    return with_replicas(num_experts, layer.num_experts - num_experts)
