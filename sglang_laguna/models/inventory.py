"""What the names of a checkpoint's tensors show to be missing or surplus, without a server."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from sglang_laguna.errors import LagunaError
from sglang_laguna.models.family import hashed_layers
from sglang_laguna.models.needless import is_embedding, is_head, is_in_tower
from sglang_laguna.models.spec import ModelSpec

ZERO_BIAS_NOTE = (
    "the routers have no e_score_correction_bias, which exllamav3 leaves out of this model's "
    "packs. Zeros stand in for it, as they do there."
)
# Only an MTP layer has these, to join a token's embedding with the model's state.
_MTP_MODULES = {"enorm", "hnorm", "eh_proj", "e_proj", "h_proj"}
# A layer that has one of the first modules has all of the second beside it.
_TOGETHER = (
    (("k_proj", "v_proj"), ("q_proj", "k_proj", "v_proj", "o_proj")),
    (("gate_proj", "up_proj"), ("gate_proj", "up_proj", "down_proj")),
    (("w1", "w3"), ("w1", "w2", "w3")),
    (("q_a_proj", "q_b_proj"), ("q_a_proj", "q_a_layernorm", "q_b_proj")),
    (("kv_a_proj_with_mqa", "kv_b_proj"), ("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj")),
    (("wq_a", "wo_a", "wo_b"), ("wq_a", "wq_b", "wkv", "wo_a", "wo_b")),
)
_LISTED = 3


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def has_zero_router_bias(spec: ModelSpec, names: Collection[str]) -> bool:
    """A pack in which only some layers lack it is damaged."""
    family = spec.family
    return (
        family.may_lack_router_bias
        and _routes_with_bias(spec)
        and not any(name.endswith(family.router_biases) for name in names)
    )


def check_inventory(spec: ModelSpec, names: Collection[str]) -> list[str]:
    """Refuses by name, and returns notes on what stands in for a missing tensor."""
    outside, by_layer = [], defaultdict[int, list[str]](list)
    for name in names:
        if (layer := spec.layer_of(name)) is not None:
            by_layer[layer].append(name)
        elif not (spec.is_draft(name) or is_in_tower(name)):
            outside.append(name)
    others = {layer: _without_experts(spec, layer, found) for layer, found in by_layer.items()}
    for layer, found in by_layer.items():
        if layer >= spec.num_layers and not _is_mtp(spec, layer, others[layer]):
            raise LagunaError(
                f"{found[0]} lies beyond config.json's {spec.num_layers} layers, and is not of an "
                "MTP layer: correct num_hidden_layers."
            )
    zero_bias = has_zero_router_bias(spec, names)
    # A file of matrices alone is not a model, and has no more to show.
    has_norms = any("norm" in name for found in others.values() for name in found)
    if any(map(is_embedding, outside)) or (has_norms and any(map(is_head, outside))):
        missing = _missing_outside(spec, outside) + _missing_biases(spec, names)
        for layer in range(spec.num_layers):
            missing += _missing_in(spec, layer, others.get(layer, []), zero_bias)
        if missing:
            raise LagunaError(
                f"the checkpoint lacks a tensor of {listed(missing)}: download or convert it again."
            )
    return [ZERO_BIAS_NOTE] if zero_bias else []


def _without_experts(spec: ModelSpec, layer: int, names: list[str]) -> list[str]:
    module, stacks = f"{spec.experts_module(layer)}.", spec.stacked_names(layer)
    biases = spec.family.router_biases  # Laguna keeps its own among the experts
    experts = [it for it in names if it.startswith((module, *stacks)) and not it.endswith(biases)]
    if experts and layer < spec.num_layers and layer not in spec.sparse_layers:
        raise LagunaError(
            f"{experts[0]} is of a routed expert, but config.json makes layer {layer} dense: "
            "use the config.json that belongs to these weights."
        )
    return sorted(set(names).difference(experts))


def _is_mtp(spec: ModelSpec, layer: int, others: list[str]) -> bool:
    """By its tensors: with one layer too few, a config would make the model's last layer MTP."""
    if not others:
        return layer in spec.draft_layers
    return any(_MTP_MODULES.intersection(name.split(".")) for name in others)


def _routes_with_bias(spec: ModelSpec) -> bool:
    config = spec.text_config
    return config.get("topk_method", "noaux_tc") == "noaux_tc" and bool(
        config.get("use_routing_bias", True)
    )


def _missing_outside(spec: ModelSpec, names: list[str]) -> list[str]:
    missing = [] if any(map(is_embedding, names)) else ["the token embedding (embed_tokens)"]
    return missing if spec.ties_head or any(map(is_head, names)) else [*missing, "lm_head"]


def _missing_biases(spec: ModelSpec, names: Collection[str]) -> list[str]:
    """The parts of a tower's fused projection have one bias between them, or none."""
    biases = {name for name in names if name.endswith(".bias") and is_in_tower(name)}
    wanted = {
        f"{block}.{part}.bias"
        for block, _, leaf in (name.removesuffix(".bias").rpartition(".") for name in biases)
        for _, parts in spec.family.vision_parts
        if leaf in parts and f"{block}.{leaf}.trellis" in names
        for part in parts
    }
    return sorted(wanted - biases)


def _missing_in(spec: ModelSpec, layer: int, names: list[str], zero_bias: bool) -> list[str]:
    if not names:
        return [f"{spec.layer_prefix}{layer}"]
    paths = [name.split(".") for name in names]
    present = {".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)}
    wanted = {
        f"{parent}.{sibling}"
        for parent, _, leaf in (module.rpartition(".") for module in present)
        for signs, siblings in _TOGETHER
        if leaf in signs
        for sibling in siblings
        if sibling not in spec.family.may_lack
    }
    if layer in spec.sparse_layers:
        block = spec.block_module(layer)
        wanted.add(spec.router_name(layer).removesuffix(".weight"))
        biases = [f"{block}.{name}" for name in spec.family.router_biases]
        table = f"{block}.gate.tid2eid"
        if table in present or layer < hashed_layers(spec.text_config):
            wanted.add(table)
        elif _routes_with_bias(spec) and not zero_bias:
            wanted.update(biases[:1] if present.isdisjoint(biases) else ())
    return sorted(wanted - present)
