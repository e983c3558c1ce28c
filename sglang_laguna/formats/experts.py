"""The experts of one MoE layer, in the byte order that checkpoints store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias, TypeVar

import torch

from sglang_laguna.formats.encodings import Encoding
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

Matrix = TypeVar("Matrix", Nvfp4Matrix, Mxfp4Matrix, Exl3Matrix)


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    """A group: experts with equal encodings and sizes. Entry `i` of each stack is expert `ids[i]`.

    Stacks of 4-bit floats lead with `[experts]`. EXL3 stacks lead with `[experts, slices]`: a slice
    is a whole expert on its share of the intermediate channels, and the slices' outputs add. Gate,
    up and down may differ in rate and codebook.
    """

    ids: tuple[int, ...]
    gate: Matrix
    up: Matrix
    down: Matrix

    @property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        return self.gate, self.up, self.down

    @property
    def encodings(self) -> tuple[Encoding, ...]:
        return tuple(matrix.encoding for matrix in self.matrices)

    @property
    def slices(self) -> int:
        return self.gate.svh.shape[1] if isinstance(self.gate, Exl3Matrix) else 1

    @property
    def width(self) -> int:
        """One expert's intermediate channels, over all its slices."""
        if isinstance(self.gate, Exl3Matrix):
            return self.slices * self.gate.svh.shape[-1]
        return self.gate.codes.shape[-2]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for matrix in self.matrices for tensor in matrix.tensors]

    def to(self, device: torch.device | str) -> Experts[Matrix]:
        return Experts(self.ids, self.gate.to(device), self.up.to(device), self.down.to(device))

    def dequantize(
        self, slot: int, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gate and up `[width, hidden]` and down `[hidden, width]`, with any slices joined."""
        gate, up, down = (matrix[slot].dequantize(dtype) for matrix in self.matrices)
        if gate.dim() == 2:
            return gate, up, down
        return gate.flatten(0, 1), up.flatten(0, 1), down.transpose(0, 1).flatten(1)


HotGroup: TypeAlias = Experts[Nvfp4Matrix] | Experts[Mxfp4Matrix]
TailGroup: TypeAlias = Experts[Exl3Matrix]


@dataclass(frozen=True)
class LayerWeights:
    """One rank's share of a layer, by the ids that the rank's router gives.

    An id in no group adds nothing. An id in several has other channels in each, and they add: so
    an expert's slices may differ in width or in encoding.
    """

    num_experts: int
    hidden: int
    width: int  # the most intermediate channels that one expert has here
    hot: tuple[HotGroup, ...] = ()
    tail: tuple[TailGroup, ...] = ()

    @property
    def groups(self) -> tuple[Experts[Any], ...]:
        return *self.hot, *self.tail

    @property
    def encodings(self) -> frozenset[Encoding]:
        return frozenset(encoding for group in self.groups for encoding in group.encodings)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for group in self.groups for tensor in group.tensors)

    def to(self, device: torch.device | str) -> LayerWeights:
        hot = tuple(group.to(device) for group in self.hot)
        return replace(self, hot=hot, tail=tuple(group.to(device) for group in self.tail))


def layer_of(num_experts: int, hidden: int, groups: Sequence[Experts[Any]]) -> LayerWeights:
    """Sort `groups` into the two tiers, leaving out the empty ones."""
    widths: Counter[int] = Counter()
    for group in groups:
        widths.update(dict.fromkeys(group.ids, group.width))
    hot = tuple(group for group in groups if group.ids and not isinstance(group.gate, Exl3Matrix))
    tail = tuple(group for group in groups if group.ids and isinstance(group.gate, Exl3Matrix))
    return LayerWeights(num_experts, hidden, max(widths.values(), default=0), hot, tail)
