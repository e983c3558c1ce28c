"""Noticing a parameter that is filled, but wrongly: with zeros for padding, or twice over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from sglang.srt.layers.linear import LinearBase, MergedColumnParallelLinear, RowParallelLinear
from sglang.srt.runtime_context import get_parallel

from sglang_laguna.backend.symbolic import PlainSource, SymbolicWeight
from sglang_laguna.backend.tracing import Place, Trace, place_of
from sglang_laguna.backend.unread import Reading, Rules
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.inventory import listed
from sglang_laguna.models.needless import is_borrowed, is_in_tower


class Filling:
    """Made before a model is loaded, and checked afterwards."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._places = {name: place_of(it) for name, it in self._parameters()}
        # A packed module gives these up at the end of the loading.
        self._symbolic = {n: it for n, it in self._parameters() if isinstance(it, SymbolicWeight)}

    def check(self, reading: Reading) -> None:
        sources: dict[Place, dict[str, Trace]] = defaultdict(dict)
        for name, trace in reading.traces.items():
            for write in trace.writes:
                sources[write.place][name] = trace
        for name, parameter in self._parameters():
            place = place_of(self._symbolic.get(name, parameter))
            if place != self._places.get(name) or not (stored := sources.get(place)):
                continue
            if rivals := self._rivals(name, parameter, stored, reading.rules):
                trellis = " and a trellis" if self._trellis_bytes(name) else ""
                raise LagunaError(
                    f"{name} is stored twice over, in {listed(rivals)}{trellis}: "
                    "remove the stale tensors, or download or convert the checkpoint again."
                )
            if self._is_padded(name, parameter, stored):
                raise LagunaError(
                    f"{name} is larger than its stored {listed(list(stored))}, and would be filled "
                    "up with zeros: use the config.json that belongs to these weights."
                )

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """SGLang pads towers and vocabularies on purpose, and may tie the latter."""
        for name, parameter in self._model.named_parameters():
            if parameter.is_meta:  # all of these have the same place
                continue
            if name.endswith(("weight", "bias")) and not (is_in_tower(name) or is_borrowed(name)):
                yield name, parameter

    def _trellis_bytes(self, name: str) -> int:
        """What the trellises fill of a packed module's parameter. They leave no trace."""
        if (weight := self._symbolic.get(name)) is None:
            return 0
        blocks = (it for it in weight.blocks if not isinstance(it.source, PlainSource | None))
        return sum(block.area.size for block in blocks) * weight.element_size()

    def _rivals(
        self, name: str, parameter: torch.Tensor, stored: Mapping[str, Trace], rules: Rules
    ) -> list[str]:
        """The stored tensors, if together they wrote more than the parameter holds."""
        weight = self._symbolic.get(name, parameter)
        place, trellis = self._places[name], self._trellis_bytes(name)
        if isinstance(weight, SymbolicWeight):
            room = weight.numel() * weight.element_size() - trellis
        else:
            room = weight.untyped_storage().nbytes()
        # A draft is also offered tensors of its target and of other MTP layers.
        layers = defaultdict(list)
        for source in stored:
            layers[rules.section(source)].append(source)
        for names in layers.values():
            writes = {it for n in names for it in stored[n].writes if it.place == place}
            origins = len({write.traces for write in writes}) + bool(trellis)
            if origins > 1 and sum(write.nbytes for write in writes) > room:
                return names
        return []

    def _is_padded(self, name: str, weight: torch.Tensor, stored: Mapping[str, Trace]) -> bool:
        layer = self._model.get_submodule(name.rpartition(".")[0])
        if not isinstance(layer, LinearBase) or weight.dim() != 2 or self._trellis_bytes(name):
            return False
        if weight.is_cpu and get_parallel().tp_size > 1:
            return False  # SGLang widens layers until the ranks divide them
        dtypes = weight.dtype, *(trace.dtype for trace in stored.values())
        if not all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes):
            return False
        # Of the others, the ranks may hold the same heads.
        is_shared_out = isinstance(layer, MergedColumnParallelLinear | RowParallelLinear)
        needed = layer.input_size * layer.output_size if is_shared_out else weight.numel()
        if sum(trace.shape.numel() for trace in stored.values()) >= needed:
            return False
        # A loader may also repeat what is stored.
        return not (weight.any(0).all() and weight.any(1).all())
