"""What `sglang-laguna inspect` reports about a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.sharding import Shard, working_tp_sizes
from sglang_laguna.models.spec import PROJECTIONS

_GIB = 2**30
_SHOWN_EXPERTS = 4


@dataclass(frozen=True)
class LayerSummary:
    layer: int
    hot_experts: list[int]
    tail_experts: list[int]
    tail_bits: int | None
    bits_per_weight: float
    uncalibrated_experts: int
    saliency: tuple[float, ...] | None
    routed_tokens: tuple[float, ...] | None


@dataclass(frozen=True)
class RankMemory:
    tp: int
    expert_bytes: int  # of the hybrid layers
    other_bytes: int  # an even share of the rest, though every rank keeps all norms and routers


@dataclass(frozen=True)
class Summary:
    model_type: str
    num_experts: int
    hidden: int
    width: int
    flavour: str
    compacted: bool
    tier: str
    tier_map: str
    fingerprint: str
    bits_per_weight: float  # every stored scale counted
    nominal_bits: float
    kept_layers: list[int]
    calibration: dict[str, Any] | None
    memory: list[RankMemory]
    layers: list[LayerSummary]


def summarize(checkpoint: Checkpoint) -> Summary:
    """Also refuses the bad scales that the server would meet only while loading."""
    spec, tier_map = checkpoint.spec, checkpoint.tier_map
    layers = [_layer_summary(checkpoint, layer) for layer in tier_map.layers]
    other_bytes = _other_bytes(checkpoint)
    return Summary(
        model_type=checkpoint.config["model_type"],
        num_experts=spec.num_experts,
        hidden=spec.hidden,
        width=spec.width,
        flavour=checkpoint.flavour.name,
        compacted=any(
            len(checkpoint.tail_in_base(layer)) < len(plan.tail)
            for layer, plan in tier_map.layers.items()
        ),
        tier=tier_map.tier,
        tier_map=str(checkpoint.map_path),
        fingerprint=tier_map.fingerprint,
        bits_per_weight=sum(layer.bits_per_weight for layer in layers) / len(layers),
        nominal_bits=sum(plan.nominal_bits for plan in tier_map.layers.values()) / len(layers),
        kept_layers=list(tier_map.kept_layers),
        calibration=tier_map.calibration,
        memory=[
            RankMemory(tp, checkpoint.expert_bytes(Shard(0, tp)), other_bytes // tp)
            for tp in working_tp_sizes(spec.width)
            if _attention_splits(checkpoint.config, tp)
        ],
        layers=layers,
    )


def render(summary: Summary) -> str:
    lines = [
        f"Model     {summary.model_type}, {summary.num_experts} experts a layer, "
        f"hidden {summary.hidden}, width {summary.width}",
        f"Base      {summary.flavour} NVFP4, {'compacted' if summary.compacted else 'full'}",
        f"Tier map  {summary.tier_map} (fingerprint {summary.fingerprint})",
        f"Tier      {summary.tier}, {summary.bits_per_weight:.3f} bits a weight "
        f"({summary.nominal_bits:.3f} nominal)",
    ]
    if summary.kept_layers:
        lines.append(f"Kept      layers {', '.join(map(str, summary.kept_layers))}")
    if uncalibrated := sum(layer.uncalibrated_experts for layer in summary.layers):
        lines.append(f"Warning   tail experts encoded without calibration: {uncalibrated}")
    lines += ["", "Weights on each rank, in GiB", " TP  hybrid experts    other    total"]
    for rank in summary.memory:
        experts, other = rank.expert_bytes / _GIB, rank.other_bytes / _GIB
        lines.append(f"{rank.tp:3d} {experts:15.3f} {other:8.3f} {experts + other:8.3f}")
    header = "Layer   hot  tail  tail bits  bits a weight"
    if any(layer.saliency for layer in summary.layers):
        header += "   saliency  in hot  most salient experts"
    return "\n".join([*lines, "", header, *map(_layer_line, summary.layers)])


def _layer_line(layer: LayerSummary) -> str:
    line = (
        f"{layer.layer:5d} {len(layer.hot_experts):5d} {len(layer.tail_experts):5d} "
        f"{layer.tail_bits or '-':>10} {layer.bits_per_weight:14.3f}"
    )
    if not layer.saliency or (total := sum(layer.saliency)) <= 0:
        return line
    shares = [value / total for value in layer.saliency]
    top = sorted(range(len(shares)), key=lambda expert: -shares[expert])[:_SHOWN_EXPERTS]
    in_hot = sum(shares[expert] for expert in layer.hot_experts)
    leaders = ", ".join(f"{expert} ({shares[expert]:.0%})" for expert in top)
    return f"{line} {total:10.3g} {in_hot:7.0%}  {leaders}"


def _layer_summary(checkpoint: Checkpoint, layer: int) -> LayerSummary:
    spec, plan = checkpoint.spec, checkpoint.hybrid_plan(layer)
    weights = spec.num_experts * len(PROJECTIONS) * spec.hidden * spec.width
    return LayerSummary(
        layer=layer,
        hot_experts=sorted(plan.hot),
        tail_experts=sorted(plan.tail),
        tail_bits=plan.bits if plan.tail else None,
        bits_per_weight=8 * checkpoint.layer_bytes(layer) / weights,
        uncalibrated_experts=checkpoint.check_scales(layer),
        saliency=plan.saliency,
        routed_tokens=plan.routed_tokens,
    )


def _other_bytes(checkpoint: Checkpoint) -> int:
    base, hybrid_layers = checkpoint.require_base(), checkpoint.tier_map.layers
    return sum(
        base.info(name).nbytes
        for name in base.names
        if (tensor := checkpoint.spec.parse(name)) is None or tensor.layer not in hybrid_layers
    )


def _attention_splits(config: dict[str, Any], tp: int) -> bool:
    """SGLang deals out query heads evenly, and deals out or repeats KV heads."""
    per_layer, kv = config.get("num_attention_heads_per_layer"), config.get("num_key_value_heads")
    heads = per_layer if isinstance(per_layer, list) else [config.get("num_attention_heads")]
    if isinstance(kv, int) and kv > 0 and kv % tp and tp % kv:
        return False
    return all(count % tp == 0 for count in heads if isinstance(count, int))
