"""Everything that differs between models. To support another, add a row to `FAMILIES`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.storage.fields import as_integer, as_list, as_word, shown, wrong

PROJECTIONS = ("gate", "up", "down")
_MAX_LAYERS = 1 << 10
_MAX_EXPERTS = 1 << 14
_MAX_CHANNELS = 1 << 17

Config = Mapping[str, Any]


def _every_layer(config: Config, count: int) -> list[int]:
    return list(range(count))


def _laguna_sparse_layers(config: Config, count: int) -> list[int]:
    kinds = config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (count - 1)
    kinds = as_list(kinds, "mlp_layer_types", _MAX_LAYERS)[:count]
    return [layer for layer, kind in enumerate(kinds) if kind == "sparse"]


def _qwen_sparse_layers(config: Config, count: int) -> list[int]:
    dense = as_list(config.get("mlp_only_layers") or [], "mlp_only_layers", _MAX_LAYERS)
    step = as_integer(config.get("decoder_sparse_step", 1), "decoder_sparse_step", 1, _MAX_LAYERS)
    return [layer for layer in range(count) if layer not in dense and (layer + 1) % step == 0]


@dataclass(frozen=True)
class Family:
    """Tensor names are the checkpoint's, relative to the MoE block."""

    block: str = "model.layers.{layer}.mlp"
    router: str = "gate.weight"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # Unquantized experts may be stored stacked: gate and up in one tensor, down in another.
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    width_key: str = "moe_intermediate_size"
    sparse_layers: Callable[[Config, int], list[int]] = _every_layer


FAMILIES = {
    "laguna": Family(sparse_layers=_laguna_sparse_layers),
    "qwen3_moe": Family(sparse_layers=_qwen_sparse_layers),
    "granitemoe": Family(
        block="model.layers.{layer}.block_sparse_moe",
        router="router.layer.weight",
        stacked=("input_linear.weight", "output_linear.weight"),
        width_key="intermediate_size",
    ),
}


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
    hidden: int
    width: int
    sparse_layers: tuple[int, ...]

    def block_module(self, layer: int) -> str:
        return self.family.block.format(layer=layer)

    def experts_module(self, layer: int) -> str:
        return f"{self.block_module(layer)}.experts"

    def router_name(self, layer: int) -> str:
        return f"{self.block_module(layer)}.{self.family.router}"

    def stacked_names(self, layer: int) -> tuple[str, str]:
        gate_up, down = (f"{self.block_module(layer)}.{name}" for name in self.family.stacked)
        return gate_up, down

    def matrix_name(self, layer: int, expert: int, projection: str) -> str:
        module = self.family.projections[PROJECTIONS.index(projection)]
        return f"{self.experts_module(layer)}.{expert}.{module}"

    def matrix_shape(self, projection: str) -> tuple[int, int]:
        """`(out, in)`, as `nn.Linear` holds it."""
        return (self.hidden, self.width) if projection == "down" else (self.width, self.hidden)

    def parse(self, name: str) -> ExpertTensor | None:
        """Which routed expert a tensor belongs to, if any."""
        match = self._expert_pattern.fullmatch(name)
        if match is None:
            return None
        layer, expert, module, suffix = match.groups()
        projection = PROJECTIONS[self.family.projections.index(module)]
        return ExpertTensor(int(layer), int(expert), projection, suffix)

    @cached_property
    def _expert_pattern(self) -> re.Pattern[str]:
        number = "([0-9]{1,9})"
        block = number.join(re.escape(part) for part in self.family.block.split("{layer}"))
        return re.compile(
            rf"{block}\.experts\.{number}\.({'|'.join(self.family.projections)})\.(.+)"
        )


def model_spec(config: Config) -> ModelSpec:
    """The sizes in a `config.json`, if hybrid layers can serve that model."""
    family = FAMILIES.get(as_word(config.get("model_type")) or "")
    if family is None:
        raise wrong("model_type", config.get("model_type"), f"one of {', '.join(FAMILIES)}")
    if as_word(activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise LagunaError(f"hidden_act is {shown(activation)}, but hybrid experts run only silu.")

    def size(key: str, high: int) -> int:
        return as_integer(config.get(key), key, 1, high)

    def channels(key: str) -> int:
        if size(key, _MAX_CHANNELS) % ROTATION:
            raise wrong(key, config[key], f"a multiple of {ROTATION}")
        return size(key, _MAX_CHANNELS)

    num_layers = size("num_hidden_layers", _MAX_LAYERS)
    experts_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    num_experts = size(experts_key, _MAX_EXPERTS)
    return ModelSpec(
        family,
        num_layers,
        num_experts,
        top_k=size("num_experts_per_tok", num_experts),
        hidden=channels("hidden_size"),
        width=channels(family.width_key),
        sparse_layers=tuple(family.sparse_layers(config, num_layers)),
    )
