"""One model's sizes and tensor names, from its `config.json`."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats import mxfp4
from sglang_laguna.formats.activation import Activation
from sglang_laguna.formats.experts import padded
from sglang_laguna.models.families import FAMILIES
from sglang_laguna.models.family import MAX_LAYERS, Config, Family, Tables, is_dense
from sglang_laguna.models.limits import MAX_CHANNELS, check_limits
from sglang_laguna.storage.fields import as_integer, as_object, as_word, shown, wrong

PROJECTIONS = ("gate", "up", "down")
MAX_EXPERTS = 1 << 14
_MAX_DRAFT_LAYERS = 16
_EXPERTS_KEYS = ("num_local_experts", "n_routed_experts", "num_experts")
_DRAFT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_WRAPPER = "mistral3"  # which holds dense text models too
_NUMBER = "([0-9]{1,9})"


class ExpertTensor(NamedTuple):
    layer: int
    expert: int
    projection: str
    suffix: str


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    num_layers: int
    num_experts: int
    top_k: int
    hidden: int  # the experts' inputs and outputs
    width: int
    sparse_layers: tuple[int, ...]
    model_hidden: int  # the same, unless the experts work in a smaller, latent space
    # MTP layers, numbered on from the model's own. A checkpoint may lack them.
    draft_layers: tuple[int, ...] = ()
    draft_experts: int = 0  # in each of those
    tables: Tables = field(default_factory=dict, compare=False, repr=False)
    # `config.json`, with any nested `text_config` laid over it.
    text_config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def padded_width(self) -> int:
        return padded(self.width)

    @property
    def padding(self) -> float:
        """A trellis's weights over the expert's own."""
        return self.padded_width / self.width * (padded(self.hidden) / self.hidden)

    @property
    def projections(self) -> tuple[str, ...]:
        """Those of `PROJECTIONS` that its experts have."""
        return PROJECTIONS[-len(self.family.projections) :]

    @property
    def unusual_experts(self) -> str | None:
        """What sets its experts apart from those that the tiers of the published layout hold."""
        if self.hidden != padded(self.hidden):
            return f"a hidden size of {self.hidden}, which is no multiple of 128"
        if self.family.biased:
            return "experts with biases"
        return None if self.projections == PROJECTIONS else "experts without a gate"

    def activation(self, layer: int) -> Activation:
        return self.family.activation(self.text_config | self.config_fixes, layer)

    @property
    def layer_prefix(self) -> str:
        """What stands before a layer's number in its tensors' names."""
        return self.family.block.partition("{layer}")[0]

    @property
    def ties_head(self) -> bool:
        return self.text_config.get("tie_word_embeddings") is True

    @property
    def config_fixes(self) -> dict[str, Any]:
        """What SGLang must read in the place of some of the config's values."""
        return self.family.config_fixes(self.text_config)

    @cached_property
    def table_tensors(self) -> dict[str, torch.dtype | None]:
        """The n-gram tables' tensors, each with its type if SGLang takes only one."""
        return {
            f"{self.layer_prefix}{layer}.{name}": dtype
            for layer in range(self.num_layers)
            for name, dtype in self.tables.get(layer, {}).items()
        }

    def experts_in(self, layer: int) -> int:
        return self.draft_experts if layer in self.draft_layers else self.num_experts

    def named_as(self, tensors: Container[str]) -> ModelSpec:
        """With whichever of the family's blocks a checkpoint's routers lie in."""
        for block in (self.family.block, *self.family.other_blocks):
            spec = replace(self, family=replace(self.family, block=block))
            if any(spec.router_name(layer) in tensors for layer in self.sparse_layers):
                return spec
        return self

    def block_module(self, layer: int) -> str:
        if layer >= self.num_layers and self.family.draft_block:
            return self.family.draft_block.format(layer=layer - self.num_layers)
        return self.family.block.format(layer=layer)

    def experts_module(self, layer: int) -> str:
        return f"{self.block_module(layer)}.experts"

    def router_name(self, layer: int) -> str:
        return f"{self.block_module(layer)}.{self.family.router}"

    def stacked_names(self, layer: int) -> tuple[str, ...]:
        return tuple(f"{self.block_module(layer)}.{name}" for name in self.family.stacked)

    def stacks(self, layer: int) -> dict[str, tuple[str, ...]]:
        """The projections that each of those holds."""
        names = self.stacked_names(layer)
        first = len(self.projections) - len(names) + 1
        held = self.projections[:first], *((it,) for it in self.projections[first:])
        return dict(zip(names, held, strict=True))

    def matrix_name(self, layer: int, expert: int | str, projection: str) -> str:
        module = self.family.projections[self.projections.index(projection)]
        return f"{self.experts_module(layer)}.{expert}.{module}"

    def matrix_shape(self, projection: str) -> tuple[int, int]:
        """`(out, in)`, as `nn.Linear` holds it."""
        return (self.hidden, self.width) if projection == "down" else (self.width, self.hidden)

    def parse(self, name: str) -> ExpertTensor | None:
        """Which routed expert a tensor belongs to, if any."""
        for pattern, first_layer in self._expert_patterns:
            if match := pattern.fullmatch(name):
                layer, expert, module, suffix = match.groups()
                projection = self.projections[self.family.projections.index(module)]
                return ExpertTensor(first_layer + int(layer), int(expert), projection, suffix)
        return None

    def source_names(self, name: str) -> list[str]:
        """The source's tensors that lie, one after another, in a pack's tensor of this name."""
        for joined, parts in self.family.joined_modules:
            if f".{joined}." in name:
                return [name.replace(joined, part) for part in parts]
        return [name]

    def layer_of(self, name: str) -> int | None:
        """The number of the model's own layer, or of an MTP layer numbered like it."""
        match = re.match(rf"{re.escape(self.layer_prefix)}{_NUMBER}\.", name)
        return int(match[1]) if match else None

    def any_layer_of(self, name: str) -> int | None:
        """Also of an MTP layer that the checkpoint numbers from zero."""
        match = re.search(rf"\bmtp\.(?:layers\.)?{_NUMBER}\.", name)
        return self.num_layers + int(match[1]) if match else self.layer_of(name)

    def is_draft(self, name: str) -> bool:
        """Whether a tensor belongs to the MTP layers."""
        return "mtp" in name.split(".") or (self.layer_of(name) or 0) >= self.num_layers

    @cached_property
    def _expert_patterns(self) -> list[tuple[re.Pattern[str], int]]:
        blocks = [(self.family.block, 0), (self.family.draft_block, self.num_layers)]
        matrix = rf"\.experts\.{_NUMBER}\.({'|'.join(self.family.projections)})\.(.+)"
        return [
            (re.compile(_NUMBER.join(map(re.escape, block.split("{layer}"))) + matrix), first)
            for block, first in blocks
            if block
        ]


def model_spec(config: Config) -> ModelSpec:
    """The sizes in a `config.json`, if hybrid layers can serve that model."""
    text = {**config, **as_object(config.get("text_config") or {}, "text_config")}
    model_type = as_word(config.get("model_type"))
    if model_type == _WRAPPER:
        model_type = as_word(text.get("model_type"))
    if (family := FAMILIES.get(model_type or "")) is None:
        raise _unknown_model(config.get("model_type"), text)
    text |= family.usual_keys(text)
    if family.wrapper_ties_head and "tie_word_embeddings" in config:
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
    if as_word(activation := text.get("hidden_act", "silu")) not in family.hidden_acts:
        raise LagunaError(
            f"hidden_act is {shown(activation)}, "
            f"but hybrid experts run only {family.hidden_acts[0]}."
        )

    def size(key: str, high: int) -> int:
        return as_integer(text.get(key), key, 1, high)

    def first_set(keys: tuple[str, ...]) -> str:
        return next((key for key in keys if text.get(key)), keys[-1])

    num_layers = size("num_hidden_layers", MAX_LAYERS)
    num_experts = size(experts_key := first_set(_EXPERTS_KEYS), MAX_EXPERTS)
    top_k = size("num_experts_per_tok", num_experts)
    hidden = size(key := first_set((family.latent_key, "hidden_size")), MAX_CHANNELS)
    if hidden % mxfp4.GROUP:
        raise wrong(key, hidden, f"a multiple of {mxfp4.GROUP}")
    key = first_set(_DRAFT_KEYS)
    drafts = max(
        as_integer(text.get(key) or 0, key, 0, _MAX_DRAFT_LAYERS), family.least_drafts(text)
    )
    check_limits(config)
    spec = ModelSpec(
        family,
        num_layers,
        num_experts,
        top_k,
        hidden,
        width=size(family.width_key, MAX_CHANNELS),
        sparse_layers=tuple(family.sparse_layers(text, num_layers)),
        model_hidden=size("hidden_size", MAX_CHANNELS),
        draft_layers=tuple(range(num_layers, num_layers + drafts)),
        draft_experts=size(first_set((family.draft_experts_key, experts_key)), MAX_EXPERTS),
        tables=family.tables(text),
        text_config=text,
    )
    for layer in spec.sparse_layers:
        spec.activation(layer)  # refuses a bad limit
    return spec


def _unknown_model(model_type: object, config: Config) -> LagunaError:
    # Families that we lack have other keys for their experts.
    mentions = (value for key, value in config.items() if "expert" in key or "moe" in key)
    if as_word(model_type) and not any(mentions):
        return is_dense(model_type)
    return wrong("model_type", model_type, f"one of {', '.join(FAMILIES)}")
