"""Stage 2 under `--bpw`: share the bits out over the whole model, by sensitivity.

Sizes are in bits for each weight of one matrix, so an expert at 3 bits has a size of 9.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import torch

from sglang_laguna.convert.quantizers.allocation import allocate
from sglang_laguna.convert.quantizers.distortion import unbiased_distortion
from sglang_laguna.convert.settings import PlanSettings
from sglang_laguna.convert.sources.expert import Side
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import LayerSplit, LayerWork, Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import NVFP4
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec

_RATE_COUNT = 4  # whole ones; each is a kernel to build, and a fifth gains next to nothing
# The share of the loss that LDLQ leaves on new text. Hidden states favour some directions much more
# than activations do, so there is more to gain in gate and up.
_AFTER_LDLQ = {Side.FRONT: 0.54, Side.DOWN: 0.77}
# Other text needs other experts and layers than the calibration did, so each expert is worth this
# many of the model's typical ones more. A mean would follow the few that have massive activations.
_HEDGE = 1.5
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Budget:
    size: float  # for all experts of the split layers
    rates: list[float]


def layer_weights(spec: ModelSpec) -> int:
    return spec.num_experts * len(spec.projections) * spec.hidden * spec.width


def fixed_bits(source: Source, settings: PlanSettings) -> dict[int, float]:
    """The bits a weight of each layer that the plan has no say in."""
    spec, stored = source.spec, source.expert_bytes()
    bits = {layer: (source.float4(layer) or NVFP4).bits for layer in settings.hot_layers}
    for layer in settings.keep_layers:
        float4 = source.float4(layer)
        bits[layer] = float4.bits if float4 else 8 * stored[layer] / layer_weights(spec)
    return bits


def budget_of(spec: ModelSpec, settings: PlanSettings, fixed: Mapping[int, float]) -> Budget:
    assert settings.bpw
    layers, padding = len(settings.split_layers(spec)), spec.padding
    spare = settings.bpw * len(spec.sparse_layers) - sum(fixed.values())
    rates = settings.rates or _rates_near(spare / max(layers, 1) / padding, settings)
    if spare + _ROUNDING < layers * rates[0] * padding:
        least = (sum(fixed.values()) + layers * rates[0] * padding) / len(spec.sparse_layers)
        raise LagunaError(
            f"--bpw {settings.bpw:g} is too little: counting any kept layers, hot layers and "
            f"padding, these experts take at least {math.ceil(least * 100) / 100:g} bits a weight"
        )
    return Budget((spare + _ROUNDING) * spec.num_experts * len(spec.projections), rates)


def split_by_sensitivity(
    source: Source, work: Work, settings: PlanSettings, pending: Collection[int]
) -> dict[int, LayerSplit]:
    spec, experts = source.spec, range(source.spec.num_experts)
    splits = {layer: LayerSplit(list(experts), [], []) for layer in settings.hot_layers}
    if layers := settings.split_layers(spec):
        budget = budget_of(spec, settings, fixed_bits(source, settings))
        pairs = list(product(budget.rates, repeat=len(Side)))
        by_layer = zip(layers, sensitivities(map(work.layer, layers), settings), strict=True)
        options = [_options(source, layer, found, pairs, settings) for layer, found in by_layer]
        sizes, losses = map(torch.cat, zip(*options, strict=True))
        # exllamav3 runs a layer's experts as one: at one rate, and with none of them hot.
        together = spec.num_experts if settings.engine else 1
        if settings.engine:
            sizes, losses = (
                it[:, :-1].unflatten(0, (-1, together)).sum(1) for it in (sizes, losses)
            )
        picks = allocate(sizes, losses, budget.size).repeat_interleave(together)
        chosen = picks.view(len(layers), -1).tolist()
        for layer, choices in zip(layers, chosen, strict=True):
            tail = [expert for expert in experts if choices[expert] < len(pairs)]
            splits[layer] = LayerSplit(
                [expert for expert in experts if choices[expert] == len(pairs)],
                tail,
                work.layer(layer).stats().starved(tail, settings.min_routed_tokens),
                {side: [pairs[choices[e]][n] for e in tail] for n, side in enumerate(Side)},
            )
    return {layer: splits[layer] for layer in pending}


def sensitivities(layers: Iterable[LayerWork], settings: PlanSettings) -> torch.Tensor:
    """float64 `[layers, experts, sides]`."""
    values = torch.stack([_measured(files, settings) for files in layers])
    return values + _HEDGE * values.flatten(0, 1).median(0).values if settings.hedge else values


def _measured(files: LayerWork, settings: PlanSettings) -> torch.Tensor:
    values = torch.stack([side.values for side in files.sensitivity().values()], 1)
    # Other text may use an expert that this one hardly did, so it counts as a typical one.
    starved = files.stats().starved(range(len(values)), settings.min_routed_tokens)
    values[starved] = values[starved].maximum(values.median(0).values)
    return values


def pair_size(pair: Sequence[float], matrices: int = len(PROJECTIONS)) -> float:
    """Of an expert with one rate for each side, before padding."""
    front, down = pair
    return (matrices - 1) * front + down


def pair_distortion(pair: Sequence[float], at_rate: Callable[[float], float]) -> list[float]:
    """What LDLQ leaves in each side, of the search's distortion `at_rate`."""
    return [_AFTER_LDLQ[side] * at_rate(rate) for side, rate in zip(Side, pair, strict=True)]


def _options(
    source: Source,
    layer: int,
    sensitivity: torch.Tensor,
    pairs: list[tuple[float, ...]],
    settings: PlanSettings,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The size and the loss of each expert at each pair of rates, and last as it is stored."""
    spec = source.spec
    distortion = [
        pair_distortion(pair, lambda bits: unbiased_distortion(settings.encoding(bits)))
        for pair in pairs
    ]
    distortion.append([0.0] * len(Side))
    padding, float4 = spec.padding, source.float4(layer)
    sizes = [padding * pair_size(pair, len(spec.projections)) for pair in pairs]
    sizes.append(len(spec.projections) * float4.bits if float4 else math.inf)
    losses = sensitivity @ sensitivity.new_tensor(distortion).mT
    return losses.new_tensor(sizes).expand_as(losses), losses


def _rates_near(mean: float, settings: PlanSettings) -> list[float]:
    rates = [rate for rate in MUL1.rates if settings.half_rates or rate % 1 == 0]
    lowest = 1 if mean < 2.5 else min(max(math.ceil(mean) - 2, 2), rates[-1] - _RATE_COUNT + 1)
    return [rate for rate in rates if lowest <= rate <= lowest + _RATE_COUNT - 1]
