"""Stage 2: decide each expert's encoding, and check that the tail saw enough tokens."""

from __future__ import annotations

from collections.abc import Callable, Collection

from sglang_laguna.convert.settings import PlanSettings
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import LayerSplit, Work
from sglang_laguna.errors import LagunaError

# Gives the splits of the layers that it is given.
Splitter = Callable[[Source, Work, PlanSettings, Collection[int]], dict[int, LayerSplit]]


def plan(
    source: Source,
    work: Work,
    settings: PlanSettings,
    layers: Collection[int],
    split: Splitter,
    accept_uncalibrated: bool,
) -> None:
    """Write the split of each of `layers`, or of none if any fails the coverage gate."""
    converted = [layer for layer in settings.converted_layers(source.spec) if layer in layers]
    pending = [layer for layer in converted if not work.layer(layer).split_path.exists()]
    if not pending:
        return
    splits = split(source, work, settings, pending)
    if not accept_uncalibrated:
        _check_coverage(splits, settings.min_routed_tokens, work)
    for layer in pending:
        work.layer(layer).write_split(splits[layer])


def export_tail(source: Source, work: Work, layer: int) -> None:
    """Copy a layer's tail experts into its folder, so that it can be encoded without the source."""
    files = work.layer(layer)
    tail = files.split().tail
    if tail and not files.weights_path.exists():
        files.write_tail_weights({expert: source.read_expert(layer, expert) for expert in tail})


def _check_coverage(splits: dict[int, LayerSplit], minimum: int, work: Work) -> None:
    stats = {layer: work.layer(layer).stats() for layer in splits}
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
