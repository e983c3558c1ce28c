"""What the code needs to know about one kind of model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.activation import SWIGLU, Activation
from sglang_laguna.models.rope import as_parameters
from sglang_laguna.storage.fields import as_integer, as_list, as_number, shown, wrong

Config = Mapping[str, Any]
# By layer, and by name within it, each tensor's type if SGLang takes only one.
Tables = dict[int, dict[str, torch.dtype | None]]
MAX_LAYERS = 1 << 10
# The values of `--moe-a2a-backend` whose formats the backend takes.
ALL_TO_ALL = ("deepep", "mooncake", "nixl")
ROUTER_BIAS = ("gate.e_score_correction_bias",)
QKV = ("q_proj", "k_proj", "v_proj")


class Altered(NamedTuple):
    """What exllamav3 did to a matrix outside the routed experts, before it encoded it."""

    factor: float = 1.0  # multiplies it
    # The count of heads in its outputs, and each one's rows in the source and in the trellis.
    heads: tuple[int, int, int] | None = None


def layer_numbers(config: Config, key: str) -> list[int]:
    """A list of flags or of layers, which is empty if the config lacks it."""
    values = as_list(config.get(key) or [], key, MAX_LAYERS)
    whole = (int(value) if isinstance(value, bool) else value for value in values)
    return [as_integer(value, f"an entry of {key}", -MAX_LAYERS, MAX_LAYERS) for value in whole]


def renamed_keys(usual: Mapping[str, str]) -> Callable[[Config], Config]:
    """`usual` gives the usual name of each of a family's own keys."""
    return lambda config: {usual[key]: config[key] for key in usual if key in config}


def is_dense(model_type: object) -> LagunaError:
    return LagunaError(
        f"this config of model_type {shown(model_type)} has no routed experts, and sglang-laguna "
        "serves only mixture-of-experts models."
    )


def every_layer(config: Config, count: int) -> list[int]:
    return list(range(count))


def by_layer_types(config: Config, count: int) -> list[int]:
    kinds = as_list(config.get("mlp_layer_types"), "mlp_layer_types", MAX_LAYERS)[:count]
    return [layer for layer, kind in enumerate(kinds) if kind == "sparse"]


def by_sparse_step(config: Config, count: int) -> list[int]:
    dense = layer_numbers(config, "mlp_only_layers")
    step = as_integer(config.get("decoder_sparse_step", 1), "decoder_sparse_step", 1, MAX_LAYERS)
    return [layer for layer in range(count) if layer not in dense and (layer + 1) % step == 0]


def after_dense_layers(config: Config, count: int) -> list[int]:
    if "first_k_dense_replace" not in config and config.get("mlp_layer_types"):
        return by_layer_types(config, count)
    first = as_integer(config.get("first_k_dense_replace"), "first_k_dense_replace", 0, MAX_LAYERS)
    step = as_integer(config.get("moe_layer_freq") or 1, "moe_layer_freq", 1, MAX_LAYERS)
    return [layer for layer in range(first, count) if layer % step == 0]


def by_layer_flags(config: Config, count: int) -> list[int]:
    """Published configs have a flag for each layer, which transformers saves as a type."""
    if config.get("moe_layer_freq") is None:
        return (by_layer_types if config.get("mlp_layer_types") else every_layer)(config, count)
    flags = layer_numbers(config, "moe_layer_freq")[:count]
    return [layer for layer, flag in enumerate(flags) if flag]


def hashed_layers(config: Config) -> int:
    """So many of the first layers choose their experts by the token alone."""
    return as_integer(config.get("num_hash_layers") or 0, "num_hash_layers", 0, MAX_LAYERS)


def clamped_swiglu(config: Config, layer: int) -> Activation:
    return Activation(limit=None if config.get("swiglu_limit") is None else swiglu_limit(config))


def swiglu_limit(config: Config, usual: float | None = None) -> float:
    if (limit := as_number(config.get("swiglu_limit", usual), "swiglu_limit")) <= 0:
        raise wrong("swiglu_limit", limit, "positive")
    return limit


@dataclass(frozen=True)
class Family:
    """Tensor names are the checkpoint's, and those after `block` are relative to it."""

    block: str = "model.layers.{layer}.mlp"
    router: str = "gate.weight"
    # Gate, if the experts have one, up and down.
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    biased: bool = False  # each projection has a bias
    # A source may store its experts stacked: a tensor for each projection, or gate with up.
    stacked: tuple[str, ...] = ("experts.gate_up_proj", "experts.down_proj")
    interleaved: bool = False  # there, the channels of gate and up alternate
    # Config values under the keys that most families have for them.
    usual_keys: Callable[[Config], Config] = lambda config: {}
    width_key: str = "moe_intermediate_size"
    # Gives the experts' inputs and outputs, in a config where those are not the hidden size.
    latent_key: str = ""
    sparse_layers: Callable[[Config, int], list[int]] = every_layer
    hidden_acts: tuple[str, ...] = ("silu", "swish")
    activation: Callable[[Config, int], Activation] = lambda config, layer: SWIGLU
    # What `block` is in checkpoints that were saved without, or with, a wrapper.
    other_blocks: tuple[str, ...] = ()
    # The block of MTP layer 0, 1 and so on, unless they are numbered on from the model's own.
    draft_block: str | None = None
    # Their least count, whatever `num_nextn_predict_layers` says.
    least_drafts: Callable[[Config], int] = lambda config: 0
    # Gives the MTP layers' expert count, in a config where that is not the model's own.
    draft_experts_key: str = ""
    # The vision tower's fused projections, each with the parts in which exllamav3 stores it.
    vision_parts: tuple[tuple[str, tuple[str, ...]], ...] = ()
    # Given the config and a module's name.
    altered: Callable[[Config, str], Altered] = lambda config, module: Altered()
    # Modules that exllamav3 stores as one, each with those of the source that share it equally.
    joined_modules: tuple[tuple[str, tuple[str, ...]], ...] = ()
    # Given the config and a fused `qkv_proj`, its rows of queries, keys and values, shard by shard.
    qkv_rows: Callable[[Config, str], list[int]] | None = None
    # The layers in which exllamav3 stores the routed `up_proj` divided by 128.
    may_divide_up: Callable[[int], bool] = lambda layer: False
    # The n-gram tables.
    tables: Callable[[Config], Tables] = lambda config: {}
    # The names that a router's selection bias may have.
    router_biases: tuple[str, ...] = ()
    # exllamav3 drops that bias, and calibrates and serves the model with zeros.
    may_lack_router_bias: bool = False
    # Modules that a layer may be without, though it has their usual siblings.
    may_lack: tuple[str, ...] = ()
    # Given the config, patterns of the stored tensors that do not bear on the answers.
    needless: Callable[[Config], tuple[str, ...]] = lambda config: ()
    # Config values that SGLang would misread or miss, each with what it must be told instead.
    config_fixes: Callable[[Config], dict[str, Any]] = lambda config: {}
    # The same for RoPE and the kinds of attention, given the config with a launch's overrides.
    # It refuses what SGLang would get wrong, so only a server asks.
    attention_fixes: Callable[[Config], dict[str, Any]] = as_parameters
    # Why transformers cannot run a model with this config, if it cannot.
    transformers_gap: Callable[[Config], str | None] = lambda config: None

    # The whole config that SGLang must read instead, if it has only another family's class.
    # That class has no towers.
    served_as: Callable[[Config], dict[str, Any]] | None = None
    # Patterns in stored names, each with what SGLang's class must be given in its place.
    renames: tuple[tuple[str, str], ...] = ()
    # SGLang's class takes the experts of a kept layer only as the source stacks them.
    loads_only_stacks: bool = False
    # The pattern of the buffers that a checkpoint must fill, as it must all parameters.
    stored_buffers: str | None = None
    # Patterns of the stored modules that SGLang's class may leave out, each as a whole.
    optional_modules: tuple[str, ...] = ()
    # Patterns of the parameters that SGLang's class rightly sets itself, or never reads.
    preset: tuple[str, ...] = ()
    # SGLang's class builds its vision tower only with an audio tower, which needs this subfolder.
    audio_folder: str = ""
    # SGLang's class raises unless a tensor of every expert reached a parameter.
    counts_experts: bool = False
    # The wrapper's config says whether the head is tied, whatever its text model's says.
    wrapper_ties_head: bool = False
    # SGLang's class reads the FP8 KV-cache scales itself.
    loads_kv_scales: bool = False
    # SGLang's class gives the runner the routed scale, and off CUDA applies it as well.
    scales_off_cuda: bool = False
    # Those for which SGLang's class has a branch. There it must apply any routed scale itself.
    all_to_all: tuple[str, ...] = ()
