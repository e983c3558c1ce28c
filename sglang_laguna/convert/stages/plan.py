"""Stage 2: choose each layer's hot experts, and check that the rest saw enough tokens."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Collection

from sglang_laguna.checkpoint.layouts.published.budget import (
    hot_expert_bytes,
    tail_expert_bytes,
    tier_budget,
)
from sglang_laguna.checkpoint.layouts.published.tail import slice_count
from sglang_laguna.convert.settings import PlanSettings
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.disk import GIB
from sglang_laguna.convert.work.folder import LayerSplit, LayerStats, Work
from sglang_laguna.errors import LagunaError


def plan(
    source: Source,
    work: Work,
    settings: PlanSettings,
    layers: Collection[int],
    accept_uncalibrated: bool,
) -> None:
    """Write the split of each of `layers`, or of none if any fails the coverage gate."""
    spec = source.spec
    converted = [layer for layer in settings.converted_layers(spec) if layer in layers]
    pending = [layer for layer in converted if not work.layer(layer).split_path.exists()]
    # A budget is shared out between all layers, so it needs them all calibrated.
    ranked = [n for n in settings.split_layers(spec) if n in pending or settings.expert_gib]
    stats = {layer: work.layer(layer).stats() for layer in ranked} if pending else {}
    counts = _hot_counts(source, settings, stats)
    splits = {
        layer: _split(stats[layer], counts[layer], settings.min_routed_tokens)
        if layer in stats
        else LayerSplit(list(range(spec.num_experts)), [], [])
        for layer in pending
    }
    if not accept_uncalibrated:
        _check_coverage(splits, stats, settings.min_routed_tokens, work)
    for layer, split in splits.items():
        work.layer(layer).write_split(split)


def export_tail(source: Source, work: Work, layer: int) -> None:
    """Copy a layer's tail experts into its folder, so that it can be encoded without the source."""
    files = work.layer(layer)
    tail = files.split().tail
    if tail and not files.weights_path.exists():
        experts = zip(tail, source.read_experts(layer, tail), strict=True)
        files.write_tail_weights(dict(experts))


def hot_total(source: Source, settings: PlanSettings) -> int:
    """How many experts of the split layers stay hot."""
    spec = source.spec
    layers = len(settings.split_layers(spec))
    if settings.expert_gib is None:
        return layers and layers * tier_budget(str(settings.tier), spec.num_experts)[0]
    hot = hot_expert_bytes(spec)
    tail = tail_expert_bytes(spec, settings.bits, slice_count(spec.width))
    stored = source.expert_bytes()
    least = sum(stored[layer] for layer in settings.keep_layers)
    least += spec.num_experts * (len(settings.hot_layers) * hot + layers * tail)
    spare = int(settings.expert_gib * GIB) - least
    if spare < 0:
        raise LagunaError(
            f"--expert-gib {settings.expert_gib:g} is too little: at {settings.bits} bits "
            f"these experts take at least {least / GIB * 1.005:.3g} GiB"
        )
    return min(layers * spec.num_experts, spare // max(hot - tail, 1))


def _hot_counts(
    source: Source, settings: PlanSettings, stats: dict[int, LayerStats]
) -> Counter[int]:
    if not stats:
        return Counter()
    if settings.tier:
        return Counter(dict.fromkeys(stats, tier_budget(settings.tier, source.spec.num_experts)[0]))
    # Outputs grow by orders of magnitude with depth, so experts are compared across layers by how
    # far they stand above their layer's median. One huge expert would distort a mean.
    standing = []
    for layer, layer_stats in stats.items():
        typical = statistics.median([value for value in layer_stats.saliency if value] or [1.0])
        standing += [(value / typical, layer) for value in layer_stats.saliency]
    best = sorted(standing, reverse=True)[: hot_total(source, settings)]
    return Counter(layer for _, layer in best)


def _split(stats: LayerStats, hot_count: int, min_routed_tokens: int) -> LayerSplit:
    ranked = sorted(range(len(stats.saliency)), key=lambda expert: -stats.saliency[expert])
    tail = sorted(ranked[hot_count:])
    starved = [expert for expert in tail if stats.routed_tokens[expert] < min_routed_tokens]
    return LayerSplit(sorted(ranked[:hot_count]), tail, starved)


def _check_coverage(
    splits: dict[int, LayerSplit], stats: dict[int, LayerStats], minimum: int, work: Work
) -> None:
    starved = [
        (stats[layer].routed_tokens[expert], layer, expert)
        for layer, split in splits.items()
        for expert in split.uncalibrated
    ]
    if starved:
        tokens, layer, expert = min(starved)
        total = sum(len(split.tail) for split in splits.values())
        raise LagunaError(
            f"the coverage gate failed: {len(starved)} of {total} tail experts got fewer than "
            f"{minimum} calibration tokens (expert {expert} of layer {layer} got {tokens}); "
            "lower --min-routed-tokens, add --accept-uncalibrated to encode them without Hessians, "
            f"or delete {work.folder} and use more --tokens or more varied --calibration text"
        )
