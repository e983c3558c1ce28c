"""Dividing a checkpoint between SGLang's loader and ours."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from sglang_laguna.backend.kv_scales import is_kv_scale
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.sharding import Shard
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.models.spec import PROJECTIONS

# Laguna's loader raises unless a tensor of each expert's projections reached a parameter.
PLACEHOLDER = "hybrid_placeholder"

NamedTensor = tuple[str, torch.Tensor]


class ExpertSource:
    """Where one worker's hybrid layers come from."""

    def __init__(self, checkpoint: Checkpoint, dummy: bool) -> None:
        self.checkpoint = checkpoint
        self.dummy = dummy
        self.layers: set[int] = set()  # those built here: a pipeline stage has only some
        self._progress: Any = None
        self._drawn: dict[tuple[int, int], LayerWeights] = {}

    def read(self, index: int, shard: Shard, device: torch.device) -> LayerWeights:
        if self.dummy:
            return self._draw(index, shard, device)
        if self._progress is None:
            self._progress = self.checkpoint.tail_progress(shard, self.layers)
        return self.checkpoint.read_layer(index, shard, self._progress)

    def _draw(self, index: int, shard: Shard, device: torch.device) -> LayerWeights:
        """Dummy weights lie on the host, as real ones do. A run of like layers shares one draw."""
        plan = self.checkpoint.hybrid_plan(index)
        sizes = len(shard.owned(plan.hot, self.checkpoint.spec.num_experts)), plan.bits
        if sizes not in self._drawn:
            self._drawn = {sizes: self.checkpoint.dummy_layer(index, shard, device).to("cpu")}
        return self._drawn[sizes]


def sglang_share(checkpoint: Checkpoint, weights: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
    """`weights` without the tensors that the backend loads itself."""
    spec, hybrid_layers = checkpoint.spec, checkpoint.tier_map.layers
    for name, tensor in _unstacked(checkpoint, weights):
        expert = spec.parse(name)
        if not (is_kv_scale(name) or (expert and expert.layer in hybrid_layers)):
            yield name, tensor
    nothing = torch.empty(0, dtype=torch.uint8)
    for layer in hybrid_layers:
        for expert_id in range(spec.num_experts):
            for projection in PROJECTIONS:
                yield f"{spec.matrix_name(layer, expert_id, projection)}.{PLACEHOLDER}", nothing


def mark_unloaded(model: torch.nn.Module) -> None:
    """SGLang serves whatever lay in memory for a weight that the checkpoint lacks."""
    for _, weight in _plain_weights(model):
        weight.fill_(torch.nan)


def require_loaded(model: torch.nn.Module, checkpoint: Checkpoint) -> None:
    for name, weight in _plain_weights(model):
        if weight.max().isnan():  # `max` passes a NaN on, and needs no second tensor
            raise LagunaError(
                f"{checkpoint.model_dir} lacks a tensor of {name}, or holds NaN in it: "
                "download or convert the checkpoint again."
            )


def _unstacked(checkpoint: Checkpoint, weights: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
    """Most of SGLang's loaders know a kept layer's experts only one by one."""
    spec = checkpoint.spec
    stacks = {
        name: (layer, projections)
        for layer in checkpoint.tier_map.kept_layers
        for name, projections in zip(
            spec.stacked_names(layer), (PROJECTIONS[:2], PROJECTIONS[2:]), strict=True
        )
    }
    for name, tensor in weights:
        if name not in stacks:
            yield name, tensor
            continue
        layer, projections = stacks[name]
        for expert, joined in enumerate(tensor):
            for projection, matrix in zip(projections, joined.chunk(len(projections)), strict=True):
                yield f"{spec.matrix_name(layer, expert, projection)}.weight", matrix


def _plain_weights(model: torch.nn.Module) -> Iterator[NamedTensor]:
    for name, parameter in model.named_parameters():
        unquantized = parameter.is_floating_point() and parameter.element_size() > 1
        if name.endswith("weight") and unquantized and parameter.numel() > 0:
            yield name, parameter.data
