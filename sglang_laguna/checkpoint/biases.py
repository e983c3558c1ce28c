"""The biases of routed experts, each stored beside its matrix."""

from __future__ import annotations

from collections.abc import Callable

import torch

from sglang_laguna.checkpoint.placement import Group
from sglang_laguna.checkpoint.stored import StoredExpert
from sglang_laguna.formats.experts import Biases, padded
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.tensor_file import StoredTensor
from sglang_laguna.storage.tensor_folder import TensorFolder

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def find_biases(
    tensors: TensorFolder, spec: ModelSpec, layer: int, expert: int
) -> tuple[StoredTensor, ...]:
    """exllamav3 pads them as it does the matrices."""
    found = tuple(tensors[f"{spec.matrix_name(layer, expert, p)}.bias"] for p in spec.projections)
    for stored, projection in zip(found, spec.projections, strict=True):
        (dtype, shape, *_), outputs = stored.info, spec.matrix_shape(projection)[0]
        if dtype not in _TYPES or shape not in ((outputs,), (padded(outputs),)):
            raise stored.fault(f"must have one float for each of {outputs} outputs.")
    return found


def read_bias(stored: StoredTensor) -> torch.Tensor:
    if not (bias := stored.read().float()).isfinite().all():
        raise stored.fault("holds NaN or infinity.")
    return bias


def zero_biases(group: Group, spec: ModelSpec, device: str = "cpu") -> Biases:
    front = len(spec.projections) - 1, group.pieces * group.form.width
    shapes = ((len(group.members), *shape) for shape in (front, (padded(spec.hidden),)))
    return Biases(*(torch.zeros(it, dtype=torch.float32, device=device) for it in shapes))


def read_biases(group: Group, find: Callable[[int], StoredExpert], spec: ModelSpec) -> Biases:
    """Of all the pieces of an expert on all ranks, only the first has the bias of down."""
    biases, width = zero_biases(group, spec), group.form.width
    for row, member in enumerate(group.members):
        *front, down = map(read_bias, find(member.expert)[0].biases)
        whole = torch.stack([bias[: spec.width] for bias in front])
        for column, piece in enumerate(member.pieces):
            own = whole[:, piece.channel : piece.channel + width]
            biases.front[row, :, column * width :][:, : own.shape[1]] = own
            if piece.channel == 0:
                biases.down[row, : spec.hidden] = down[: spec.hidden]
    return biases
