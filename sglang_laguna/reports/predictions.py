"""A checkpoint in any layout, run through transformers' own model one layer at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from sglang_laguna.checkpoint.hybrid import Checkpoint, open_checkpoint
from sglang_laguna.checkpoint.layouts import is_hybrid
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.convert.sources.routed import RoutedExperts
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.settings import wants_int8
from sglang_laguna.progress import progress
from sglang_laguna.storage.files import read_json
from sglang_laguna.storage.hub import local_folder

# A larger layer's experts are decoded each time that they are used.
_DECODED_BYTES = 4 << 30
_LENGTH_STEP = 32


@dataclass(frozen=True)
class Predictions:
    """The last layer's output for each row, which `model.logits` finishes."""

    model: StreamedModel
    hidden: list[torch.Tensor]


class HybridSource(Source):
    """Gives the tensors outside a checkpoint's hybrid experts, with any trellis decoded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.model_dir)
        self.checkpoint, self.base, self.spec = checkpoint, checkpoint.tensors, checkpoint.spec

    def other_weights(self) -> list[str]:
        return list(self._held_in)

    @cached_property
    def _held_in(self) -> dict[str, str]:
        """By the source's name of each tensor, the checkpoint's."""
        layout = self.checkpoint.layout
        left = set(layout.other_names)
        decoded = [f"{module}.weight" for module in layout.dense]
        decoded += [f"{module}.bias" for module, it in layout.dense.items() if it.parts[0].bias]
        # A 4-bit matrix goes by the name that it has unquantized.
        plain = (it for it in super().other_weights() if it in left or f"{it}_packed" in left)
        names = [*plain, *(name for name in decoded if not self.spec.is_draft(name))]
        return {part: name for name in names for part in self.spec.source_names(name)}

    def read_dense(self, name: str, device: torch.device) -> torch.Tensor:
        parts = self.spec.source_names(stored := self._held_in[name])
        tensor = self._read_stored(stored, device)
        return tensor.chunk(len(parts))[parts.index(name)] if len(parts) > 1 else tensor

    def _read_stored(self, name: str, device: torch.device) -> torch.Tensor:
        module, _, suffix = name.rpartition(".")
        if (matrix := self.checkpoint.layout.dense.get(module)) is None:
            return super().read_dense(name, device)
        if suffix == "bias" and (bias := matrix.bias()) is not None:
            return bias.to(device, torch.float32)
        return matrix.decode(device, torch.float32)


def open_source(model: str, revision: str | None = None) -> Source:
    """A checkpoint with trellis experts, or a folder with an ordinary one to set beside it."""
    folder = local_folder(model)
    if folder is None or is_hybrid(folder, read_json(folder / "config.json")):
        return HybridSource(open_checkpoint(model, revision=revision))
    source = Source(folder)
    source.require_every_expert()
    return source


def predict(source: Source, rows: list[torch.Tensor], label: str) -> Predictions:
    # Only neighbouring rows of one length share a batch, and each batch reads every expert.
    order = sorted(range(len(rows)), key=lambda number: len(rows[number]))
    longest = len(rows[order[-1]])
    model = StreamedModel(source, [_padded(rows[it], longest) for it in order], compute_device())
    hidden = model.embed()
    with progress(label, source.spec.num_layers, "layer") as bar:
        for index in range(source.spec.num_layers):
            model.advance(hidden, index, hybrid_experts(source, index, model.device))
            bar.update()
    by_row = dict(zip(order, hidden, strict=True))
    return Predictions(model, [by_row[number][: len(row)] for number, row in enumerate(rows)])


def _padded(row: torch.Tensor, most: int) -> torch.Tensor:
    """At its end, which no earlier position sees."""
    extra = min(-len(row) % _LENGTH_STEP, most - len(row))
    return torch.cat([row, row[-1:].expand(extra)])


def hybrid_experts(source: Source, index: int, device: torch.device) -> RoutedExperts | None:
    if not isinstance(source, HybridSource) or index not in source.checkpoint.layers:
        return None
    weights = source.checkpoint.read_layer(index).to(device)
    experts = _Decoded(weights)
    if wants_int8():
        return _InInt8(experts, weights, replace(source.checkpoint.options(index), int8=True))
    size = 3 * torch.float32.itemsize * weights.num_experts * weights.hidden * weights.width
    return RoutedExperts(list(experts) if size <= _DECODED_BYTES else experts)


class _InInt8(RoutedExperts):
    """Rounds every batch as a server rounds its large ones."""

    def __init__(self, experts: _Decoded, weights: LayerWeights, options: MoeOptions) -> None:
        super().__init__(experts)
        self._weights, self._options = weights, options

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return reference_moe(x, weights, ids, self._weights, self._options)


class _Decoded(Sequence[DenseExpert]):
    def __init__(self, weights: LayerWeights) -> None:
        self._weights = weights

    def __len__(self) -> int:
        return self._weights.num_experts

    def __getitem__(self, expert: Any) -> Any:
        groups = [group for group in self._weights.groups if expert in group.ids]
        if not groups:
            raise IndexError(expert)
        parts = (group.dequantize(group.ids.index(expert)) for group in groups)
        *front, down = zip(*parts, strict=True)
        hidden, biases = self._weights.hidden, []
        if found := [[it[g.ids.index(expert)] for it in g.biases] for g in groups if g.biases]:
            of_front, of_down = zip(*found, strict=True)
            biases = [*torch.cat(of_front, 1), torch.stack(of_down).sum(0)[:hidden]]
        matrices = *(torch.cat(it)[:, :hidden] for it in front), torch.cat(down, 1)[:hidden]
        return DenseExpert.of_matrices(matrices, biases)
