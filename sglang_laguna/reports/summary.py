"""What `sglang-laguna inspect` reports about a checkpoint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.placement import WHOLE, Placement, tp_sizes
from sglang_laguna.checkpoint.stored import ExpertForm, is_hot
from sglang_laguna.models.dense_sizes import dense_splits
from sglang_laguna.models.heads import attention_splits

_HOT_BITS = 4  # nominal: the scales are not counted


@dataclass(frozen=True)
class LayerSummary:
    layer: int
    hot_experts: list[int]
    tail_experts: list[int]
    tail_bits: float | None  # the mean, where they differ
    bits_per_weight: float
    uncalibrated_experts: int | None  # `None`, here and below: the headers do not say
    saliency: tuple[float, ...] | None
    routed_tokens: tuple[float, ...] | None
    expert_bits: list[float]  # nominal, by expert
    encodings: dict[str, int]  # how many matrices have each
    up_scale: int | None


@dataclass(frozen=True)
class RankMemory:
    tp: int
    expert_bytes: int  # of the hybrid layers
    other_bytes: int  # an even share of the rest, though every rank keeps all norms and routers


@dataclass(frozen=True)
class TableSummary:
    """An embedding or an n-gram table in exllamav3's row format."""

    module: str
    rows: int
    width: int
    bits: int
    is_packed: bool
    held_bytes: int  # over all ranks; `other_bytes` includes it, wherever the table lies


@dataclass(frozen=True)
class Summary:
    model_type: str
    num_experts: int
    hidden: int
    width: int
    flavour: str | None  # of the published layout's base
    compacted: bool
    tier: str
    tier_map: str | None
    fingerprint: str | None  # headers alone give none
    bits_per_weight: float  # every stored scale counted
    nominal_bits: float
    kept_layers: list[int]
    calibration: dict[str, Any] | None
    memory: list[RankMemory]
    layers: list[LayerSummary]
    layout: str
    mtp_layers: list[int]  # among `layers`; they take memory only under speculative decoding
    packed_matrices: int  # trellises outside the routed experts, which run as they are
    packed_bytes: int
    packed_encodings: dict[str, int]
    decoded_matrices: int  # those that the server holds in 16 bits
    decoding_adds_bytes: int  # over all ranks; `other_bytes` includes it
    headers_only: bool
    tables: list[TableSummary]


def summarize(checkpoint: Checkpoint, headers_only: bool = False) -> Summary:
    """Unless told not to, also refuses the bad scales that the server would meet while loading."""
    spec, layout = checkpoint.spec, checkpoint.layout
    checkpoint.check_placement(WHOLE)
    if not headers_only:
        for matrix in layout.dense.values():
            matrix.check_values()
        for table in layout.rows.values():
            table.read_code()
        for layer in checkpoint.layers:
            checkpoint.check_scales(layer)
    layers = [_layer_summary(checkpoint, layer, headers_only) for layer in checkpoint.layers]
    by_module = checkpoint.packed_linears
    packed = list(by_module.values())
    decoded = [it for module, it in layout.dense.items() if module not in by_module]
    other_bytes = sum(checkpoint.tensors.info(name).nbytes for name in layout.other_names)
    other_bytes += sum(it.packed_bytes for it in packed) + sum(it.decoded_bytes for it in decoded)
    tables = [_table_summary(checkpoint, module) for module in layout.rows]
    other_bytes += sum(table.held_bytes for table in tables)
    return Summary(
        model_type=checkpoint.config["model_type"],
        num_experts=spec.num_experts,
        hidden=spec.hidden,
        width=spec.width,
        flavour=layout.flavour.name if layout.flavour else None,
        compacted=layout.map_path is None
        or any(len(layout.tail_in_base(it.layer)) < len(it.tail_experts) for it in layers),
        tier=layout.tier,
        tier_map=str(layout.map_path) if layout.map_path else None,
        fingerprint=layout.fingerprint,
        bits_per_weight=fmean(layer.bits_per_weight for layer in layers),
        nominal_bits=fmean(bits for layer in layers for bits in layer.expert_bits),
        kept_layers=checkpoint.kept_layers,
        calibration=layout.calibration,
        memory=[
            RankMemory(tp, checkpoint.expert_bytes(Placement(0, tp)), other_bytes // tp)
            for tp in tp_sizes(spec.width)
            if attention_splits(spec.text_config, tp) and dense_splits(spec, tp)
        ],
        layers=layers,
        layout=layout.name,
        mtp_layers=[layer for layer in checkpoint.layers if layer in spec.draft_layers],
        packed_matrices=len(packed),
        packed_bytes=sum(it.packed_bytes for it in packed),
        packed_encodings=_counted(encoding for it in packed for encoding in it.encodings),
        decoded_matrices=len(decoded),
        decoding_adds_bytes=sum(it.added_bytes for it in decoded),
        headers_only=headers_only,
        tables=tables,
    )


def _table_summary(checkpoint: Checkpoint, module: str) -> TableSummary:
    table, is_packed = checkpoint.layout.rows[module], module in checkpoint.packed_tables
    nbytes = table.packed_bytes if is_packed else table.decoded_bytes
    return TableSummary(module, *table.shape, table.bits, is_packed, nbytes)


def _layer_summary(checkpoint: Checkpoint, layer: int, headers_only: bool) -> LayerSummary:
    spec, layout, forms = checkpoint.spec, checkpoint.layout, checkpoint.forms(layer)
    record = layout.record(layer)
    hot, tail = checkpoint.tiers(layer)
    bits = [_nominal_bits(form) for form in forms]
    mean = fmean(bits[expert] for expert in tail) if tail else None
    weights = len(forms) * len(spec.projections) * spec.hidden * spec.width
    return LayerSummary(
        layer=layer,
        hot_experts=hot,
        tail_experts=tail,
        tail_bits=int(mean) if mean and mean.is_integer() else mean,
        bits_per_weight=8 * checkpoint.layer_bytes(layer) / weights,
        uncalibrated_experts=record.uncalibrated_experts,
        saliency=record.saliency,
        routed_tokens=record.routed_tokens,
        expert_bits=bits,
        encodings=_counted(encoding for form in forms for encoding in form[0].encodings),
        up_scale=None
        if headers_only and layout.may_divide_up(layer)
        else checkpoint.up_scales.get(layer, 1),
    )


def _nominal_bits(form: ExpertForm) -> float:
    if is_hot(form):
        return _HOT_BITS
    rates = [fmean(encoding.bits for encoding in part.encodings) for part in form]
    return fmean(rates, [part.width for part in form])


def _counted(encodings: Iterable[object]) -> dict[str, int]:
    return dict(sorted(Counter(map(str, encodings)).items()))
