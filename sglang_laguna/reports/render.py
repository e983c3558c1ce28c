"""The text that `sglang-laguna inspect` prints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from sglang_laguna.reports.summary import LayerSummary, Summary
from sglang_laguna.units import GIB

_SHOWN_EXPERTS = 4


def render(summary: Summary) -> str:
    lines = [*_overview(summary), "", "Weights on each rank, in GiB"]
    lines.append(" TP  hybrid experts    other    total")
    for rank in summary.memory:
        experts, other = rank.expert_bytes / GIB, rank.other_bytes / GIB
        lines.append(f"{rank.tp:3d} {experts:15.3f} {other:8.3f} {experts + other:8.3f}")
    header = "Layer   hot  tail  tail bits  bits a weight"
    if any(layer.saliency for layer in summary.layers):
        header += "   saliency  in hot  most salient experts"
    else:
        header += "  matrices"
    return "\n".join([*lines, "", header, *map(_layer_line, summary.layers)])


def _overview(summary: Summary) -> Iterator[str]:
    yield (
        f"Model     {summary.model_type}, {summary.num_experts} experts a layer, "
        f"hidden {summary.hidden}, width {summary.width}"
    )
    bits = f"{summary.bits_per_weight:.3f} bits a weight ({summary.nominal_bits:.3f} nominal)"
    fingerprint = f" (fingerprint {summary.fingerprint})" if summary.fingerprint else ""
    if summary.tier_map:
        yield f"Base      {summary.flavour} NVFP4, {'compacted' if summary.compacted else 'full'}"
        yield f"Tier map  {summary.tier_map}{fingerprint}"
        yield f"Tier      {summary.tier}, {bits}"
    else:
        yield f"Layout    {summary.layout}{fingerprint}"
        yield f"Experts   {bits}"
    if summary.packed_matrices:
        yield (
            f"Linears   {summary.packed_matrices} stay packed, in "
            f"{summary.packed_bytes / GIB:.3f} GiB: {_counts(summary.packed_encodings)}"
        )
    if summary.decoded_matrices:
        yield (
            f"Decoded   {summary.decoded_matrices} trellis matrices outside the experts, "
            f"which adds {summary.decoding_adds_bytes / GIB:.3f} GiB"
        )
    for table in summary.tables:
        yield (
            f"Table     {table.module}, {table.rows} rows of {table.width} at {table.bits} bits, "
            f"{'stays packed' if table.is_packed else 'is decoded'}: "
            f"{table.held_bytes / GIB:.3f} GiB"
        )
    if divided := [layer.layer for layer in summary.layers if layer.up_scale not in (1, None)]:
        yield f"Up        stored divided by 128 in layers {_listed(divided)}"
    if summary.kept_layers:
        yield f"Kept      layers {_listed(summary.kept_layers)}"
    if summary.mtp_layers:
        yield f"MTP       layers {_listed(summary.mtp_layers)}, loaded only for speculation"
    if uncalibrated := sum(layer.uncalibrated_experts or 0 for layer in summary.layers):
        yield f"Warning   tail experts encoded without calibration: {uncalibrated}"
    if summary.headers_only:
        yield "Checked   only the shards' headers; `verify` downloads the weights and reads them"


def _layer_line(layer: LayerSummary) -> str:
    tail_bits = f"{layer.tail_bits:.3g}" if layer.tail_bits else "-"
    line = (
        f"{layer.layer:5d} {len(layer.hot_experts):5d} {len(layer.tail_experts):5d} "
        f"{tail_bits:>10} {layer.bits_per_weight:14.3f}"
    )
    if not layer.saliency or (total := sum(layer.saliency)) <= 0:
        return f"{line}  {_counts(layer.encodings)}"
    shares = [value / total for value in layer.saliency]
    top = sorted(range(len(shares)), key=lambda expert: -shares[expert])[:_SHOWN_EXPERTS]
    in_hot = sum(shares[expert] for expert in layer.hot_experts)
    leaders = _listed(f"{expert} ({shares[expert]:.0%})" for expert in top)
    return f"{line} {total:10.3g} {in_hot:7.0%}  {leaders}"


def _counts(encodings: dict[str, int]) -> str:
    return _listed(f"{count} {name}" for name, count in encodings.items())


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))
