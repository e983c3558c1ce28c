"""Noticing a stored tensor that the model does not take: SGLang would pass over it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from sglang.srt.runtime_context import get_parallel

from sglang_laguna.backend.tracing import Trace, Traced
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.inventory import listed
from sglang_laguna.models.needless import (
    is_in_tower,
    is_never_needed,
    may_be_unread,
    optional_module,
    stage_of,
)
from sglang_laguna.models.spec import ModelSpec, padded

NamedTensor = tuple[str, torch.Tensor]


def is_on_other_stage(name: str) -> bool:
    """Whether something outside the layers is the business of another pipeline stage."""
    stages, stage = get_parallel().pp_group, stage_of(name)
    return (stage == "first" and not stages.is_first_rank) or (
        stage == "last" and not stages.is_last_rank
    )


class Section(NamedTuple):
    """Where a stored tensor lies."""

    is_mtp: bool
    layer: int | None


class Rules(Protocol):
    """Which stored tensors one model may pass over."""

    @property
    def is_mtp(self) -> bool: ...

    def may_be_unread(self, name: str) -> bool: ...

    def kin(self, name: str) -> Hashable:
        """Equal for the same tensor of each expert of a layer, which ranks may share out."""

    def section(self, name: str) -> Section: ...

    def optional_module(self, name: str) -> str | None:
        """The part that holds the tensor, if SGLang may leave that out as a whole."""


@dataclass(frozen=True)
class CheckpointRules:
    """For the served checkpoint's model, or for its MTP layers."""

    spec: ModelSpec
    is_mtp: bool

    def may_be_unread(self, name: str) -> bool:
        # A draft is also offered what lies outside its target's layers.
        is_others = not self.spec.is_draft(name) if self.is_mtp else is_on_other_stage(name)
        return is_others or may_be_unread(self.spec, name)

    def kin(self, name: str) -> Hashable:
        tensor = self.spec.parse(name)
        is_expert = tensor and tensor.expert < self.spec.experts_in(tensor.layer)
        return tensor._replace(expert=0) if tensor and is_expert else name

    def section(self, name: str) -> Section:
        return Section(self.spec.is_draft(name), self.spec.any_layer_of(name))

    def optional_module(self, name: str) -> str | None:
        return optional_module(self.spec, name)


class Reading:
    """The weights for one model's loader, and what it did with each."""

    def __init__(self, weights: Iterable[NamedTensor], rules: Rules) -> None:
        self._weights, self.rules = weights, rules
        self.traces: dict[str, Trace] = {}
        self._unread: list[str] = []
        self.in_hand: str | None = None  # the tensor that the loader is working on

    def __iter__(self) -> Iterator[NamedTensor]:
        for name, tensor in self._weights:
            if is_never_needed(name):  # some loaders would stumble over it
                continue
            if type(tensor) is torch.Tensor and tensor.numel():
                trace = self.traces[name] = Trace(tensor)
                tensor = Traced.of(tensor, frozenset([trace]))
            self.in_hand = name
            yield name, tensor
            self.in_hand = None

    def note_unread(self, names: Iterable[str]) -> None:
        """Of the weights that are not ordinary tensors, those that no module took."""
        self._unread += names

    def unexplained(self) -> list[str]:
        """The tensors that were not used, though no rule makes them needless."""
        rules, used = self.rules, [name for name, trace in self.traces.items() if trace.is_used]
        unread = [name for name, trace in self.traces.items() if not trace.is_used]
        used_kin, used_sections = set(map(rules.kin, used)), set(map(rules.section, used))
        used_modules = set(map(rules.optional_module, used))

        def is_explained(name: str) -> bool:
            if rules.may_be_unread(name) or rules.kin(name) in used_kin:
                return True
            # Had SGLang built the layer or the module, its parameters would show what they lack.
            section, module = rules.section(name), rules.optional_module(name)
            if section.layer is not None and section not in used_sections:
                return rules.is_mtp or get_parallel().pp_size > 1
            return module is not None and module not in used_modules

        return [name for name in (*unread, *self._unread) if not is_explained(name)]

    def check(self) -> None:
        if names := self.unexplained():
            raise LagunaError(
                f"the model that config.json describes has no use for {listed(names)}, and might "
                "answer wrongly without: use the config.json that belongs to these weights."
            )
        for name, trace in self.traces.items():
            if trace.is_widened and name.endswith(".weight"):
                raise LagunaError(
                    f"{name} holds 8-bit codes, but SGLang reads that layer as unquantized: "
                    "use a pack in which it is 16-bit or a trellis."
                )
            if self._is_cut_short(name, trace):
                raise LagunaError(
                    f"{name} has the shape {list(trace.shape)}, which is larger than config.json "
                    "makes it: use the config.json that belongs to these weights."
                )

    def _is_cut_short(self, name: str, trace: Trace) -> bool:
        """A parallel layer takes its share from the front of a tensor of any size."""
        ranks = get_parallel()
        # Only the first rank is sure of a full share.
        if ranks.tp_rank or not trace.taken or is_in_tower(name) or self.rules.may_be_unread(name):
            return False
        return any(
            padded(channels * ranks.tp_size) < trace.shape[axis]
            for axis, channels in trace.taken.items()
        )
