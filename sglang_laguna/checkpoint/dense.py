"""Trellis matrices outside the routed experts, each a linear layer of the source."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod

import torch

from sglang_laguna.checkpoint.matrix import read_matrix
from sglang_laguna.checkpoint.stored import StoredMatrix
from sglang_laguna.checkpoint.trellis import (
    CODES_SUFFIXES,
    TRELLIS_SUFFIXES,
    find_trellis,
    stored_shape,
)
from sglang_laguna.checkpoint.values import check_matrix
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.linear import LinearWeights, join_inputs, join_outputs, trellis_linear
from sglang_laguna.models.dense_sizes import is_in_vision_tower, true_shape
from sglang_laguna.models.family import Altered
from sglang_laguna.models.spec import ModelSpec, padded
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_file import StoredTensor
from sglang_laguna.storage.tensor_folder import TensorFolder

_DECODED_BYTES = 2  # a weight
# What a packed matrix takes beside its trellis.
_BYTES_AN_OUTPUT, _BYTES_AN_INPUT = 10, 2
_SLICE = re.compile(r"(.+)\.slice\.[0-9]{1,4}")


@dataclass(frozen=True)
class DensePart:
    module: str
    stored: StoredMatrix
    shape: tuple[int, int]  # `(out, in)` without the padding
    bias: StoredTensor | None
    altered: Altered

    @property
    def encoding(self) -> Trellis:
        assert isinstance(self.stored.encoding, Trellis)
        return self.stored.encoding

    @property
    def packed_bytes(self) -> int:
        outputs, inputs = stored_shape(self.stored)
        trellis = self.stored.tensors[0].info.nbytes
        return trellis + _BYTES_AN_OUTPUT * outputs + _BYTES_AN_INPUT * inputs

    def read(self) -> LinearWeights:
        matrix = read_matrix(self.stored)
        assert isinstance(matrix, Exl3Matrix)
        kept = self._without_padding(torch.arange(len(matrix.svh), device="cpu"))
        linear = trellis_linear(matrix, kept, self.shape[1], 1 / self.altered.factor)
        return replace(linear, bias=self.read_bias())

    def read_bias(self) -> torch.Tensor | None:
        return self._without_padding(self.bias.read()) / self.altered.factor if self.bias else None

    def _without_padding(self, outputs: torch.Tensor) -> torch.Tensor:
        count, real, stored = self.altered.heads or (1, self.shape[0], self.shape[0])
        return outputs[: count * stored].unflatten(0, (count, stored))[:, :real].flatten(0, 1)


@dataclass(frozen=True)
class DenseTrellis:
    """One linear layer of the source. exllamav3 stores some in several parts."""

    parts: tuple[DensePart, ...]
    axis: int  # of the weight, along which the parts join

    @property
    def shape(self) -> tuple[int, int]:
        """`(out, in)` without the padding."""
        outputs, inputs = zip(*(part.shape for part in self.parts), strict=True)
        return (outputs[0], sum(inputs)) if self.axis else (sum(outputs), inputs[0])

    @property
    def encodings(self) -> frozenset[Trellis]:
        return frozenset(part.encoding for part in self.parts)

    @property
    def packed_bytes(self) -> int:
        return sum(part.packed_bytes for part in self.parts)

    @property
    def decoded_bytes(self) -> int:
        return _DECODED_BYTES * prod(self.shape)

    @property
    def added_bytes(self) -> int:
        """What decoding adds to the stored size."""
        stored = (tensor for part in self.parts for tensor in part.stored.tensors)
        return self.decoded_bytes - sum(tensor.info.nbytes for tensor in stored)

    def check_values(self) -> None:
        for part in self.parts:
            check_matrix(part.stored)

    def read(self) -> LinearWeights:
        """On the CPU, with its bias."""
        return (join_inputs if self.axis else join_outputs)([part.read() for part in self.parts])

    def decode(self, device: torch.device | str, dtype: torch.dtype) -> torch.Tensor:
        """The weight as `nn.Linear` holds it."""
        return self.read().dequantize(dtype, device)

    def bias(self) -> torch.Tensor | None:
        biases = [bias for part in self.parts if (bias := part.read_bias()) is not None]
        if not biases:
            return None
        return torch.cat(biases) if self.axis == 0 else torch.stack(biases).sum(0)


def find_dense(
    tensors: TensorFolder, spec: ModelSpec, names: Iterable[str], folded: bool = True
) -> dict[str, DenseTrellis]:
    """By the source's module, the trellis matrices that any of `names` belongs to.

    They are `folded` if exllamav3 wrote them, which alters some before it encodes them.
    """
    modules: dict[str, set[str]] = defaultdict(set)
    for name in names:
        module, _, suffix = name.rpartition(".")
        # A vector without its trellis is a fault too.
        if suffix in (*CODES_SUFFIXES, "suh", "svh"):
            if module.rpartition(".")[2].startswith("rank"):
                raise tensors[name].fault("is a slice, but only routed experts may be sliced.")
            modules[whole_module(spec, module)].add(module)

    return {
        whole: _joined(
            [_find_part(tensors, spec, part, folded) for part in part_modules(spec, whole, found)],
            axis=int(whole.endswith("down_proj")),
        )
        for whole, found in modules.items()
    }


def replaced_names(dense: dict[str, DenseTrellis]) -> Iterator[str]:
    """The tensors that these take the place of, should the checkpoint have them."""
    for module, matrix in dense.items():
        yield f"{module}.weight"
        for part in matrix.parts:
            yield from (f"{part.module}.{suffix}" for suffix in (*TRELLIS_SUFFIXES, "bias"))


def _joined(parts: list[DensePart], axis: int) -> DenseTrellis:
    for part in parts:
        if part.shape[1 - axis] != parts[0].shape[1 - axis]:
            raise part.stored.tensors[0].fault(f"does not fit beside {parts[0].module}.")
    return DenseTrellis(tuple(parts), axis)


def _find_part(tensors: TensorFolder, spec: ModelSpec, module: str, folded: bool) -> DensePart:
    matrix = find_trellis(tensors, module)
    stored_outputs = stored_shape(matrix)[0]
    outputs, inputs = true_shape(spec, module, stored_shape(matrix))
    with errors_at(tensors.model_dir / "config.json"):
        altered = spec.family.altered(spec.text_config, module) if folded else Altered()
    if altered.heads:
        count, real, wide = altered.heads
        outputs = count * real
        if stored_outputs != padded(count * wide):
            altered = altered._replace(heads=None)
            if stored_outputs != padded(outputs):
                raise matrix.tensors[0].fault(f"does not have config.json's {count} heads.")
    bias = tensors.get(f"{module}.bias")
    least = altered.heads[0] * altered.heads[2] if altered.heads else outputs
    if bias and not (len(bias.info.shape) == 1 and least <= bias.info.shape[0] <= stored_outputs):
        raise bias.fault(f"must have one value for each of {least} outputs.")
    return DensePart(module, matrix, (outputs, inputs), bias, altered)


def whole_module(spec: ModelSpec, module: str) -> str:
    if match := _SLICE.fullmatch(module):
        return match[1]
    block, _, leaf = module.rpartition(".")
    for fused, parts in spec.family.vision_parts:
        if leaf in parts and is_in_vision_tower(module):
            return f"{block}.{fused}"
    return module


def part_modules(spec: ModelSpec, whole: str, found: set[str]) -> list[str]:
    """All that there must be, in order, so that a missing one is refused by its name."""
    if whole in found:
        return [whole]
    if _SLICE.fullmatch(min(found)):
        return [f"{whole}.slice.{number}" for number in range(len(found))]
    block, _, fused = whole.rpartition(".")
    return [f"{block}.{leaf}" for leaf in dict(spec.family.vision_parts)[fused]]
