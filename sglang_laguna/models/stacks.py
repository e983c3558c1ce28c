"""The shapes of the tensors in which a source stacks a layer's experts."""

from __future__ import annotations

from collections.abc import Callable

from sglang_laguna.models.spec import ModelSpec


def stack_shapes(spec: ModelSpec, layer: int) -> dict[str, tuple[int, int, int]]:
    """By name, with each matrix as `nn.Linear` holds it."""
    shapes = {}
    for name, projections in spec.stacks(layer).items():
        outputs, inputs = spec.matrix_shape(projections[0])
        shapes[name] = spec.experts_in(layer), len(projections) * outputs, inputs
    return shapes


def are_transposed(spec: ModelSpec, layer: int, shape_of: Callable[[str], tuple[int, ...]]) -> bool:
    """Qwen3-VL and gpt-oss publish inputs before outputs, and some tools save them the usual way.

    Where gate and up are joined, at most one of the two stacks is square.
    """
    return any(
        outputs != inputs and shape_of(name) == (count, inputs, outputs)
        for name, (count, outputs, inputs) in stack_shapes(spec, layer).items()
    )
