"""Stage 2 for a tier or `--expert-gib`: choose each layer's hot experts."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Collection

from sglang_laguna.checkpoint.float4 import hot_expert_bytes
from sglang_laguna.checkpoint.layouts.published.budget import (
    tail_expert_bytes,
    tier_budget,
)
from sglang_laguna.checkpoint.layouts.published.tail import slice_count
from sglang_laguna.convert.settings import PlanSettings
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import LayerSplit, LayerStats, Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.units import GIB


def split_by_saliency(
    source: Source, work: Work, settings: PlanSettings, pending: Collection[int]
) -> dict[int, LayerSplit]:
    spec = source.spec
    # A budget is shared out between all layers, so it needs them all calibrated.
    ranked = [n for n in settings.split_layers(spec) if n in pending or settings.expert_gib]
    stats = {layer: work.layer(layer).stats() for layer in ranked}
    counts = _hot_counts(source, settings, stats)
    return {
        layer: _split(stats[layer], counts[layer], settings.min_routed_tokens)
        if layer in stats
        else LayerSplit(list(range(spec.num_experts)), [], [])
        for layer in pending
    }


def hot_total(spec: ModelSpec, settings: PlanSettings, kept_bytes: int) -> int:
    """How many experts of the split layers stay hot."""
    layers = len(settings.split_layers(spec))
    if settings.expert_gib is None:
        return layers and layers * tier_budget(str(settings.tier), spec.num_experts)[0]
    hot = hot_expert_bytes(spec)
    tail = tail_expert_bytes(spec, settings.bits, slice_count(spec.width))
    least = kept_bytes + spec.num_experts * (len(settings.hot_layers) * hot + layers * tail)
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
    kept_bytes = sum(source.expert_bytes()[layer] for layer in settings.keep_layers)
    best = sorted(standing, reverse=True)[: hot_total(source.spec, settings, kept_bytes)]
    return Counter(layer for _, layer in best)


def _split(stats: LayerStats, hot_count: int, min_routed_tokens: int) -> LayerSplit:
    ranked = sorted(range(len(stats.saliency)), key=lambda expert: -stats.saliency[expert])
    tail = sorted(ranked[hot_count:])
    return LayerSplit(sorted(ranked[:hot_count]), tail, stats.starved(tail, min_routed_tokens))
