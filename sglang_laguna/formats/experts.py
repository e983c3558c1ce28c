"""The experts of one MoE layer, in the byte order that checkpoints store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch

from sglang_laguna.formats.encodings import Encoding
from sglang_laguna.formats.exl3 import ROTATION, Exl3Matrix
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

Matrix = TypeVar("Matrix", Nvfp4Matrix, Mxfp4Matrix, Exl3Matrix)


def padded(channels: int) -> int:
    """As a trellis stores them."""
    return -(-channels // ROTATION) * ROTATION


class Biases(NamedTuple):
    """float32, and added to each projection's results."""

    front: torch.Tensor  # [experts, gate and up or up alone, width]
    down: torch.Tensor  # [experts, stored hidden]


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    """A group: experts with equal encodings and sizes. Entry `i` of each stack is expert `ids[i]`.

    Stacks of 4-bit floats lead with `[experts]`. EXL3 stacks lead with `[experts, slices]`: a slice
    is a whole expert on its share of the intermediate channels, and the slices' outputs add. Gate,
    up and down may differ in rate and codebook.
    """

    ids: tuple[int, ...]
    gate: Matrix | None
    up: Matrix
    down: Matrix
    biases: Biases | None = None

    @classmethod
    def of(
        cls, ids: Sequence[int], matrices: Sequence[Matrix], biases: Biases | None = None
    ) -> Experts[Matrix]:
        return cls(
            tuple(ids),
            matrices[0] if len(matrices) > 2 else None,
            matrices[-2],
            matrices[-1],
            biases,
        )

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.up, self.down) if self.gate is None else (self.gate, self.up, self.down)

    @property
    def encodings(self) -> tuple[Encoding, ...]:
        return tuple(matrix.encoding for matrix in self.matrices)

    @property
    def slices(self) -> int:
        return self.up.svh.shape[1] if isinstance(self.up, Exl3Matrix) else 1

    @property
    def width(self) -> int:
        """One expert's intermediate channels, over all its slices."""
        if isinstance(self.up, Exl3Matrix):
            return self.slices * self.up.svh.shape[-1]
        return self.up.codes.shape[-2]

    @property
    def tensors(self) -> list[torch.Tensor]:
        stored: list[torch.Tensor] = [
            tensor for matrix in self.matrices for tensor in matrix.tensors
        ]
        return [*stored, *(self.biases or ())]

    def to(self, device: torch.device | str) -> Experts[Matrix]:
        biases = self.biases and Biases(*(bias.to(device) for bias in self.biases))
        return Experts.of(self.ids, [matrix.to(device) for matrix in self.matrices], biases)

    def dequantize(self, slot: int, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
        """Any gate, and up, `[width, hidden]`, and down `[hidden, width]`, with slices joined."""
        *front, down = (matrix[slot].dequantize(dtype) for matrix in self.matrices)
        if down.dim() == 2:
            return *front, down
        return *(matrix.flatten(0, 1) for matrix in front), down.transpose(0, 1).flatten(1)


HotGroup: TypeAlias = Experts[Nvfp4Matrix] | Experts[Mxfp4Matrix]
TailGroup: TypeAlias = Experts[Exl3Matrix]


@dataclass(frozen=True)
class LayerWeights:
    """One rank's share of a layer, by the ids that the rank's router gives.

    An id in no group adds nothing. An id in several has other channels in each, and they add: so
    an expert's slices may differ in width or in encoding. Their biases of down add too.
    """

    num_experts: int
    hidden: int  # the model's
    width: int  # the most intermediate channels that one expert has here
    hot: tuple[HotGroup, ...] = ()
    tail: tuple[TailGroup, ...] = ()

    @property
    def stored_hidden(self) -> int:
        """The matrices', whose further channels are fed zeros and dropped."""
        return padded(self.hidden)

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
    hot = tuple(group for group in groups if group.ids and not isinstance(group.up, Exl3Matrix))
    tail = tuple(group for group in groups if group.ids and isinstance(group.up, Exl3Matrix))
    return LayerWeights(num_experts, hidden, max(widths.values(), default=0), hot, tail)
