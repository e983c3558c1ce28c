"""Seeded random weights and batches, the same for every runner."""

from __future__ import annotations

import zlib
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice

import torch

from benchmarks.layer.cases import MODELS, TIERS, Case, Model, Tier
from sglang_laguna.bench.workload import Batch, draw_batches, uniform_routing
from sglang_laguna.formats.encodings import NVFP4
from sglang_laguna.formats.experts import Experts, LayerWeights, layer_of
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.formats.synthetic import random_group, with_shared_vectors

_POPULARITY_SPREAD = 0.75  # deviation of an expert's log-popularity under skewed routing


def make_weights(case: Case, hybrid: bool, device: torch.device) -> LayerWeights:
    """One rank's layer: the case's tier, or with every expert in NVFP4 in the order of its id."""
    model = replace(MODELS[case.model], width=MODELS[case.model].width // case.tp)
    rng = torch.Generator(device).manual_seed(0)
    if hybrid:
        tier = TIERS[case.tier]
        return draw_layer(model, replace(tier, slices=max(1, tier.slices // case.tp)), rng)
    group = random_group(range(model.num_experts), NVFP4, model.hidden, model.width, rng)
    return layer_of(model.num_experts, model.hidden, [_as_marlin_stores(group)])


def draw_layer(model: Model, tier: Tier, rng: torch.Generator) -> LayerWeights:
    order, groups = iter(_expert_order(model)), []
    for encoding, size in tier.group_sizes(model.num_experts).items():
        ids = list(islice(order, size))
        group = random_group(ids, encoding, model.hidden, model.width, rng, tier.slices)
        groups.append(_as_marlin_stores(group) if encoding == NVFP4 else group)
    layer = layer_of(model.num_experts, model.hidden, groups)
    return with_shared_vectors(layer) if tier.shared_vectors else layer


def clone_weights(layer: LayerWeights) -> LayerWeights:
    """The same values at other addresses: one reference checks them all, and no cache can tell."""
    return deepcopy(layer)


def make_batches(case: Case, device: torch.device) -> list[Batch]:
    model = MODELS[case.model]
    rng = torch.Generator(device).manual_seed(zlib.crc32(case.batch_key.encode()))
    uniform = uniform_routing(model.num_experts, model.top_k)
    routing = uniform if case.routing == "uniform" else partial(_skewed_routes, case)
    return draw_batches(case.tokens, model.hidden, model.top_k, routing, rng)


def _skewed_routes(case: Case, rows: int, rng: torch.Generator) -> torch.Tensor:
    model, device = MODELS[case.model], rng.device

    # Drawing each route's side first makes the shares exact, whatever the popularities.
    skew = TIERS[case.tier].skew
    favoured_count = round(model.num_experts * skew.experts)
    is_favoured = torch.rand(rows, model.top_k, generator=rng, device=device) < skew.routes
    normal = torch.randn(model.num_experts, generator=torch.Generator().manual_seed(1))
    popularity = (_POPULARITY_SPREAD * normal).exp().to(device).expand(rows, -1)
    favoured, rest = (
        torch.multinomial(part, model.top_k, generator=rng)
        for part in popularity.tensor_split([favoured_count], dim=1)
    )
    places = torch.where(
        is_favoured,
        favoured.gather(1, (is_favoured.cumsum(1) - 1).clamp(min=0)),
        rest.gather(1, ((~is_favoured).cumsum(1) - 1).clamp(min=0)) + favoured_count,
    )
    return torch.tensor(_expert_order(model), device=device)[places]


def _expert_order(model: Model) -> list[int]:
    """Expert ids in no order. The first get the most precise encoding, and the skew's favour."""
    return torch.randperm(model.num_experts, generator=torch.Generator().manual_seed(0)).tolist()


def _as_marlin_stores(group: Experts[Nvfp4Matrix]) -> Experts[Nvfp4Matrix]:
    """Marlin holds global scales in bf16, and one for gate and up together."""
    gate, up, down = (
        replace(matrix, multiplier=source.multiplier.bfloat16().float())
        for matrix, source in zip(group.matrices, (group.up, group.up, group.down), strict=True)
    )
    return Experts(group.ids, gate, up, down)
