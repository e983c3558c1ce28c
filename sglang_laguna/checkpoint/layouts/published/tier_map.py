"""The tier map: which experts of each layer are hot, and the bits of the rest."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.fields import (
    as_integer,
    as_list,
    as_number,
    as_object,
    as_word,
    is_true,
    shown,
    wrong,
)
from sglang_laguna.storage.files import errors_at, read_json, write_json

BIT_WIDTHS = (2, 3, 4)  # of the published layout's tail
FORMAT_VERSION = 1
CUSTOM = "custom"
_HOT_BITS = 4  # nominal: the scales are not counted
TAIL_BITS = {"TR2": 2, "TR3": 3}
_ENCODINGS = {f"trellis{bits}": bits for bits in BIT_WIDTHS}
_AVERAGE_SLACK = 0.0051  # averages may be rounded to two decimals


@dataclass(frozen=True)
class LayerPlan:
    hot: tuple[int, ...]
    tail: tuple[int, ...]
    bits: int
    # Records of the calibration, one number for each expert id.
    saliency: tuple[float, ...] | None = None
    routed_tokens: tuple[float, ...] | None = None

    @property
    def nominal_bits(self) -> float:
        hot, tail = len(self.hot), len(self.tail)
        return (hot * _HOT_BITS + tail * self.bits) / (hot + tail)


@dataclass(frozen=True)
class TierMap:
    tier: str
    layers: dict[int, LayerPlan]
    kept_layers: tuple[int, ...] = ()
    coverage_gate: dict[str, Any] = field(default_factory=lambda: {"passed": True})
    calibration: dict[str, Any] | None = None
    base_fingerprint: str | None = None
    conversion_id: str | None = None

    @property
    def fingerprint(self) -> str:
        """Equal for maps that serve the same thing, however they are spelled or ordered."""
        layers = [
            (layer, sorted(plan.hot), plan.bits if plan.tail else None)
            for layer, plan in sorted(self.layers.items())
        ]
        facts = self.tier, layers, sorted(self.kept_layers), self.base_fingerprint
        return hashlib.sha256(json.dumps([*facts, self.conversion_id]).encode()).hexdigest()[:12]


def tier_name(value: object, name: str = "tier") -> str:
    """`TR2`, `TR3` or `custom`, from any letter case."""
    for tier in (*TAIL_BITS, CUSTOM):
        if as_word(value) == tier.lower():
            return tier
    raise wrong(name, value, "TR2, TR3 or custom")


def map_name(tier: str) -> str:
    return f"laguna-{tier.lower()}-tier-map.json"


def read_tier_map(path: Path, spec: ModelSpec) -> TierMap:
    document = read_json(path)
    with errors_at(path):
        return _parse(document, spec)


def write_tier_map(path: Path, tier_map: TierMap) -> None:
    extras = {
        "kept_layers": sorted(tier_map.kept_layers),
        "calibration": tier_map.calibration,
        "base_fingerprint": tier_map.base_fingerprint,
        "conversion_id": tier_map.conversion_id,
    }
    layers = sorted(tier_map.layers.items())
    document = {
        "format_version": FORMAT_VERSION,
        "tier": tier_map.tier,
        "coverage_gate": tier_map.coverage_gate,
        "bit_budget": _budget(tier_map),
        **{key: value for key, value in extras.items() if value},
        "layers": {str(layer): _layer_entry(plan) for layer, plan in layers},
    }
    write_json(path, document)


def _layer_entry(plan: LayerPlan) -> dict[str, Any]:
    records = {"saliency": plan.saliency, "routed_tokens": plan.routed_tokens}
    return {
        "hot_experts": list(plan.hot),
        "tail_experts": list(plan.tail),
        "hot_encoding": "nvfp4",
        "tail_encoding": f"trellis{plan.bits}",
        **{key: list(values) for key, values in records.items() if values is not None},
    }


def _budget(tier_map: TierMap) -> dict[str, Any]:
    plans = list(tier_map.layers.values())
    average = round(sum(plan.nominal_bits for plan in plans) / max(len(plans), 1), 6)
    budget: dict[str, Any] = {"hot_encoding": "nvfp4", "hot_weight_bits": _HOT_BITS}
    if tier_map.tier != CUSTOM:
        budget |= {
            "tail_encoding": f"trellis{plans[0].bits}",
            "tail_weight_bits": plans[0].bits,
            "hot_experts_per_sparse_layer": len(plans[0].hot),
            "tail_experts_per_sparse_layer": len(plans[0].tail),
            "target_average_weight_bits": average,
        }
    return budget | {"nominal_average_weight_bits": average, "budget_passed": True}


def _parse(document: dict[str, Any], spec: ModelSpec) -> TierMap:
    version = document.get("format_version", FORMAT_VERSION)
    if as_integer(version, "format_version", 1, 1 << 30) > FORMAT_VERSION:
        raise LagunaError(
            f"format_version is {shown(version)}, but this release reads up to {FORMAT_VERSION}; "
            "upgrade sglang-laguna."
        )
    tier = tier_name(document.get("tier"))
    gate = as_object(document.get("coverage_gate"), "coverage_gate")
    if not is_true(gate.get("passed")):
        raise LagunaError(
            "the coverage gate did not pass, so some tail experts saw too little calibration "
            "text; convert again with more."
        )
    layers: dict[int, LayerPlan] = {}
    for key, entry in as_object(document.get("layers"), "layers").items():
        layer = _sparse_layer(key, "a key of layers", spec)
        if layer in layers:
            raise LagunaError(f"layer {layer} appears twice in layers.")
        layers[layer] = _parse_layer(entry, f"layers.{layer}", spec.num_experts)
    listed = as_list(document.get("kept_layers") or [], "kept_layers", spec.num_layers)
    kept = {_sparse_layer(value, "an entry of kept_layers", spec) for value in listed}
    for layer in spec.sparse_layers:
        if layer in kept and layer in layers:
            raise LagunaError(f"layer {layer} is in both layers and kept_layers.")
        if layer not in kept and layer not in layers:
            raise LagunaError(f"the map has no entry for sparse layer {layer}.")
    if not layers:
        raise LagunaError("the map has no hybrid layer.")
    if kept and tier != CUSTOM:
        raise LagunaError(f"kept_layers needs the tier custom, not {tier}.")
    _check_budget(document.get("bit_budget"), tier, layers, spec.num_experts)
    calibration = document.get("calibration")
    return TierMap(
        tier,
        dict(sorted(layers.items())),
        tuple(sorted(kept)),
        gate,
        calibration if isinstance(calibration, dict) else None,
        _optional_text(document, "base_fingerprint"),
        _optional_text(document, "conversion_id"),
    )


def _sparse_layer(value: object, name: str, spec: ModelSpec) -> int:
    layer = as_integer(value, name, 0, spec.num_layers - 1)
    if layer not in spec.sparse_layers:
        raise LagunaError(f"the map lists layer {layer}, which is dense in config.json.")
    return layer


def _parse_layer(value: object, name: str, num_experts: int) -> LayerPlan:
    entry = as_object(value, name)

    def ids(key: str) -> tuple[int, ...]:
        values = as_list(entry.get(key), f"{name}.{key}", num_experts)
        label = f"an entry of {name}.{key}"
        return tuple(as_integer(value, label, 0, num_experts - 1) for value in values)

    hot, tail = ids("hot_experts"), ids("tail_experts")
    counts = Counter(hot + tail)
    for expert in range(num_experts):
        if counts[expert] != 1:
            raise LagunaError(
                f"{name} lists expert {expert} {counts[expert]} times, but hot_experts and "
                f"tail_experts together must hold each of the {num_experts} experts once."
            )
    if hot and as_word(entry.get("hot_encoding")) != "nvfp4":
        raise wrong(f"{name}.hot_encoding", entry.get("hot_encoding"), "nvfp4")
    bits = _ENCODINGS.get(as_word(entry.get("tail_encoding")) or "")
    if tail and bits is None:
        expected = f"one of {', '.join(_ENCODINGS)}"
        raise wrong(f"{name}.tail_encoding", entry.get("tail_encoding"), expected)
    saliency, routed = (
        _record(entry.get(key), num_experts) for key in ("saliency", "routed_tokens")
    )
    return LayerPlan(hot, tail, bits or _HOT_BITS, saliency, routed)


def _record(value: object, num_experts: int) -> tuple[float, ...] | None:
    """Serving does not use these, and other tools' maps may give the names another meaning."""
    if not isinstance(value, list) or len(value) != num_experts:
        return None
    try:
        return tuple(as_number(number, "a record") for number in value)
    except LagunaError:
        return None


def _optional_text(document: dict[str, Any], key: str) -> str | None:
    value = document.get(key)
    if value is not None and not isinstance(value, str):
        raise wrong(key, value, "a string")
    return value


def _check_budget(value: object, tier: str, layers: dict[int, LayerPlan], num_experts: int) -> None:
    budget = as_object({} if value is None and tier == CUSTOM else value, "bit_budget")
    if not is_true(budget.get("budget_passed", tier == CUSTOM)):
        raise wrong("bit_budget.budget_passed", budget.get("budget_passed"), "true")
    if tier == CUSTOM:
        return
    bits = TAIL_BITS[tier]

    def number(key: str) -> float:
        return as_number(budget.get(key), f"bit_budget.{key}")

    for key, word in {"hot_encoding": "nvfp4", "tail_encoding": f"trellis{bits}"}.items():
        if as_word(budget.get(key)) != word:
            raise wrong(f"bit_budget.{key}", budget.get(key), f"{word} in {tier}")
    for key, expected in {"hot_weight_bits": _HOT_BITS, "tail_weight_bits": bits}.items():
        if number(key) != expected:
            raise wrong(f"bit_budget.{key}", budget[key], f"{expected} in {tier}")
    hot, tail = (
        as_integer(budget.get(key), f"bit_budget.{key}", 0, num_experts)
        for key in ("hot_experts_per_sparse_layer", "tail_experts_per_sparse_layer")
    )
    for layer, plan in layers.items():
        if (len(plan.hot), len(plan.tail)) != (hot, tail):
            raise LagunaError(
                f"layer {layer} has {len(plan.hot)} hot and {len(plan.tail)} tail experts, "
                f"but bit_budget says {hot} and {tail}."
            )
        if plan.tail and plan.bits != bits:
            name = f"layers.{layer}.tail_encoding"
            raise wrong(name, f"trellis{plan.bits}", f"trellis{bits} in {tier}")
    average = (hot * _HOT_BITS + tail * bits) / num_experts
    nominal, target = "nominal_average_weight_bits", "target_average_weight_bits"
    if abs(number(nominal) - average) > _AVERAGE_SLACK:
        raise wrong(f"bit_budget.{nominal}", budget[nominal], f"{average:g} for these experts")
    if average > number(target) + _AVERAGE_SLACK:
        raise wrong(f"bit_budget.{target}", budget[target], f"at least the actual {average:g}")
