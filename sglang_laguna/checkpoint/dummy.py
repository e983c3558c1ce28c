"""Random experts with the forms of a checkpoint's, for `--load-format dummy`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from sglang_laguna.checkpoint.biases import zero_biases
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.placement import Group, Placement
from sglang_laguna.checkpoint.stored import SliceForm
from sglang_laguna.formats.experts import Experts, LayerWeights, layer_of, padded
from sglang_laguna.formats.synthetic import random_group

_Size = tuple[SliceForm, int, int]  # with the counts of pieces and of experts


class DummyLayers:
    """They lie on the host, as real ones do. A run of like layers shares one draw."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._drawn: dict[tuple[_Size, ...], list[Experts[Any]]] = {}

    def layer(self, index: int, placement: Placement, device: torch.device | str) -> LayerWeights:
        spec = self._checkpoint.spec
        groups = sorted(self._checkpoint.groups(index, placement), key=lambda g: repr(_size(g)))
        sizes = tuple(map(_size, groups))
        if sizes not in self._drawn:
            self._drawn = {sizes: self._draw(groups, torch.Generator(device).manual_seed(index))}
        placed = [
            replace(
                drawn,
                ids=tuple(member.slot for member in group.members),
                biases=zero_biases(group, spec) if spec.family.biased else None,
            )
            for drawn, group in zip(self._drawn[sizes], groups, strict=True)
        ]
        return layer_of(len(placement.experts(spec.experts_in(index))), spec.hidden, placed)

    def _draw(self, groups: Sequence[Group], rng: torch.Generator) -> list[Experts[Any]]:
        hidden = padded(self._checkpoint.spec.hidden)
        return [
            random_group(range(count), form.encodings, hidden, pieces * form.width, rng, pieces).to(
                "cpu"
            )
            for form, pieces, count in map(_size, groups)
        ]


def _size(group: Group) -> _Size:
    return group.form, group.pieces, len(group.members)
