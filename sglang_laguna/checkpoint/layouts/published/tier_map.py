"""The tier map: which experts of each layer are hot, and the bits of the rest."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.layouts.published import schema
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.fields import as_integer, as_model, as_word, shown, wrong
from sglang_laguna.storage.files import errors_at, read_json, write_json

BIT_WIDTHS = (2, 3, 4)  # of the published layout's tail
FORMAT_VERSION = 1
CUSTOM = "custom"
_HOT_BITS = 4  # nominal: the scales are not counted
TAIL_BITS = {"TR2": 2, "TR3": 3}
TIERS = (*TAIL_BITS, CUSTOM)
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
    for tier in TIERS:
        if as_word(value) == tier.lower():
            return tier
    raise wrong(name, value, "TR2, TR3 or custom")


def map_name(tier: str) -> str:
    return f"laguna-{tier.lower()}-tier-map.json"


def read_tier_map(path: Path, spec: ModelSpec) -> TierMap:
    document = read_json(path)
    with errors_at(path):
        return _parse(document, spec)


def write_tier_map(path: Path, tier_map: TierMap) -> str:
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
    return write_json(path, document)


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


def _parse(fields: dict[str, Any], spec: ModelSpec) -> TierMap:
    if (version := as_model(schema.Version, fields).format_version) > FORMAT_VERSION:
        raise LagunaError(
            f"format_version is {shown(version)}, but this release reads up to {FORMAT_VERSION}; "
            "upgrade sglang-laguna."
        )
    document = as_model(schema.Document, fields)
    tier = tier_name(document.tier)
    if not document.coverage_gate.passed:
        raise LagunaError(
            "the coverage gate did not pass, so some tail experts saw too little calibration "
            "text; convert again with more."
        )
    layers: dict[int, LayerPlan] = {}
    for key, entry in document.layers.items():
        layer = _sparse_layer(key, "a key of layers", spec)
        if layer in layers:
            raise LagunaError(f"layer {layer} appears twice in layers.")
        layers[layer] = _layer_plan(entry, f"layers.{layer}", spec.num_experts)
    kept = {_sparse_layer(it, "an entry of kept_layers", spec) for it in document.kept_layers}
    for layer in spec.sparse_layers:
        if layer in kept and layer in layers:
            raise LagunaError(f"layer {layer} is in both layers and kept_layers.")
        if layer not in kept and layer not in layers:
            raise LagunaError(f"the map has no entry for sparse layer {layer}.")
    if not layers:
        raise LagunaError("the map has no hybrid layer.")
    if kept and tier != CUSTOM:
        raise LagunaError(f"kept_layers needs the tier custom, not {tier}.")
    _check_budget(document.bit_budget, tier, layers, spec.num_experts)
    return TierMap(
        tier,
        dict(sorted(layers.items())),
        tuple(sorted(kept)),
        document.coverage_gate.model_dump(),
        document.calibration,
        document.base_fingerprint,
        document.conversion_id,
    )


def _sparse_layer(value: object, name: str, spec: ModelSpec) -> int:
    layer = as_integer(value, name, 0, spec.num_layers - 1)
    if layer not in spec.sparse_layers:
        raise LagunaError(f"the map lists layer {layer}, which is dense in config.json.")
    return layer


def _layer_plan(entry: schema.LayerEntry, name: str, num_experts: int) -> LayerPlan:
    hot, tail = tuple(entry.hot_experts), tuple(entry.tail_experts)
    counts = Counter(hot + tail)
    for expert in (*counts, *range(num_experts)):
        if expert not in range(num_experts):
            raise wrong(f"an expert of {name}", expert, f"from 0 to {num_experts - 1}")
        if counts[expert] != 1:
            raise LagunaError(
                f"{name} lists expert {expert} {counts[expert]} times, but hot_experts and "
                f"tail_experts together must hold each of the {num_experts} experts once."
            )
    if hot and entry.hot_encoding != "nvfp4":
        raise wrong(f"{name}.hot_encoding", entry.hot_encoding, "nvfp4")
    bits = _ENCODINGS.get(entry.tail_encoding or "")
    if tail and bits is None:
        raise wrong(f"{name}.tail_encoding", entry.tail_encoding, f"one of {', '.join(_ENCODINGS)}")
    saliency, routed = (
        tuple(record) if record and len(record) == num_experts else None
        for record in (entry.saliency, entry.routed_tokens)
    )
    return LayerPlan(hot, tail, bits or _HOT_BITS, saliency, routed)


def _check_budget(
    fields: dict[str, Any] | None, tier: str, layers: dict[int, LayerPlan], num_experts: int
) -> None:
    budget = (
        as_model(schema.CustomBudget, fields or {}, "bit_budget")
        if tier == CUSTOM
        else as_model(schema.TierBudget, fields, "bit_budget")
    )
    if not budget.budget_passed:
        raise LagunaError("bit_budget.budget_passed is not true.")
    if isinstance(budget, schema.TierBudget):
        _check_tier(budget, tier, layers, num_experts)


def _check_tier(
    budget: schema.TierBudget, tier: str, layers: dict[int, LayerPlan], num_experts: int
) -> None:
    bits = TAIL_BITS[tier]
    fixed = {"hot_encoding": "nvfp4", "tail_encoding": f"trellis{bits}"}
    for key, expected in (fixed | {"hot_weight_bits": _HOT_BITS, "tail_weight_bits": bits}).items():
        if (found := getattr(budget, key)) != expected:
            raise wrong(f"bit_budget.{key}", found, f"{expected} in {tier}")
    hot, tail = budget.hot_experts_per_sparse_layer, budget.tail_experts_per_sparse_layer
    for layer, plan in layers.items():
        if (len(plan.hot), len(plan.tail)) != (hot, tail):
            raise LagunaError(
                f"layer {layer} has {len(plan.hot)} hot and {len(plan.tail)} tail experts, "
                f"but bit_budget says {shown(hot)} and {shown(tail)}."
            )
        if plan.tail and plan.bits != bits:
            name = f"layers.{layer}.tail_encoding"
            raise wrong(name, f"trellis{plan.bits}", f"trellis{bits} in {tier}")
    average = (hot * _HOT_BITS + tail * bits) / num_experts
    nominal, target = budget.nominal_average_weight_bits, budget.target_average_weight_bits
    if abs(nominal - average) > _AVERAGE_SLACK:
        name = "bit_budget.nominal_average_weight_bits"
        raise wrong(name, nominal, f"{average:g} for these experts")
    if average > target + _AVERAGE_SLACK:
        name = "bit_budget.target_average_weight_bits"
        raise wrong(name, target, f"at least the actual {average:g}")
