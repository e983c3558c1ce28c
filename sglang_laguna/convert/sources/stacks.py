"""A layer whose experts are stored stacked, in one tensor for each projection or for two."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from sglang_laguna.convert.sources.expert import SourceExpert, SourceMatrix, bias_key
from sglang_laguna.convert.sources.matrices import check_weight, read_weight
from sglang_laguna.formats import mxfp4
from sglang_laguna.formats.fp8 import Fp8Matrix
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.models.stacks import are_transposed, stack_shapes
from sglang_laguna.storage.tensor_folder import TensorFolder

# gpt-oss's MXFP4 takes these two in the place of a stack, and always has its outputs first.
_CODES, _SCALES = "_blocks", "_scales"


def is_stacked(tensors: TensorFolder, spec: ModelSpec, layer: int) -> bool:
    first = spec.stacked_names(layer)[0]
    return first in tensors or first + _CODES in tensors


class Stacks:
    def __init__(self, tensors: TensorFolder, spec: ModelSpec, layer: int) -> None:
        self._tensors, self._spec, self._layer = tensors, spec, layer
        self._is_mxfp4 = spec.stacked_names(layer)[0] not in tensors
        self._is_transposed = not self._is_mxfp4 and are_transposed(
            spec, layer, lambda name: tensors.info(name).shape
        )

    def check(self) -> Iterator[str | None]:
        """Check the headers, and name every tensor that has a use."""
        tensors = self._tensors
        for name, (count, outputs, inputs) in stack_shapes(self._spec, self._layer).items():
            if self._is_mxfp4:
                groups = count, outputs, inputs // mxfp4.GROUP
                tensors[name + _CODES].require(torch.uint8, (*groups, mxfp4.GROUP // 2))
                tensors[name + _SCALES].require(torch.uint8, groups)
                yield from (name + _CODES, name + _SCALES)
            else:
                sizes = (inputs, outputs) if self._is_transposed else (outputs, inputs)
                yield from (name, check_weight(tensors, name, (count, *sizes)))
                yield from (f"{name}_input_scale", f"{name}_activation_scale")
            if self._spec.family.biased:
                yield from (f"{name}_bias", check_weight(tensors, f"{name}_bias", (count, outputs)))

    def matrices(self, expert: int) -> SourceExpert:
        found: SourceExpert = {}
        for name, projections in self._spec.stacks(self._layer).items():
            found |= self._split(self._read(name, expert), projections)
        return found

    def biases(self, expert: int) -> SourceExpert:
        found: SourceExpert = {}
        for name, projections in self._spec.stacks(self._layer).items():
            bias = self._tensors.mapped(f"{name}_bias")[expert].clone()
            found |= self._split(bias, tuple(map(bias_key, projections)))
        return found

    def _read(self, name: str, expert: int) -> SourceMatrix:
        if self._is_mxfp4:
            codes, scales = (self._tensors.mapped(name + it)[expert] for it in (_CODES, _SCALES))
            return Mxfp4Matrix(codes.flatten(1).clone(), scales.clone())
        weight = read_weight(self._tensors, name, expert)
        if not self._is_transposed:
            return weight
        plain = weight.dequantize(torch.bfloat16) if isinstance(weight, Fp8Matrix) else weight
        return plain.mT.contiguous()

    def _split(self, joined: SourceMatrix, keys: tuple[str, ...]) -> SourceExpert:
        if len(keys) == 1:
            return {keys[0]: joined}
        alternate = self._spec.family.interleaved

        def half(rows: torch.Tensor, index: int) -> torch.Tensor:
            return (rows[index::2] if alternate else rows.chunk(2)[index]).contiguous()

        if isinstance(joined, torch.Tensor):
            return {key: half(joined, index) for index, key in enumerate(keys)}
        return {
            key: type(joined)(*(half(tensor, index) for tensor in joined.tensors))
            for index, key in enumerate(keys)
        }
