"""Seeded random weights and batches, the same for every runner."""

from __future__ import annotations

import zlib
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice

import torch

from benchmarks.cases import MODELS, PLANNED_ROWS, TIERS, Case, Model, Tier
from sglang_laguna.formats.encodings import NVFP4
from sglang_laguna.formats.experts import Experts, LayerWeights, layer_of
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.formats.synthetic import random_group, with_shared_vectors

_POPULARITY_SPREAD = 0.75  # deviation of an expert's log-popularity under skewed routing


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor  # bfloat16 [rows, hidden]
    weights: torch.Tensor  # float32 [rows, top_k]
    ids: torch.Tensor  # int32 [rows, top_k]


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


def expert_bytes(layer: LayerWeights) -> torch.Tensor:
    """The stored size of each expert, by id, on the CPU."""
    sizes = torch.zeros(layer.num_experts, dtype=torch.int64)
    for group in layer.groups:
        total = sum(tensor.nbytes for tensor in group.tensors)
        sizes[list(group.ids)] = total // len(group.ids)
    return sizes


def batch_count(tokens: int) -> int:
    """Small batches differ most in which encodings they meet, so they get the most draws."""
    if tokens > PLANNED_ROWS:
        return 1
    return 32 if tokens <= 16 else 8 if tokens <= 256 else 4 if tokens <= 1024 else 2


def make_batches(case: Case, device: torch.device) -> list[Batch]:
    model = MODELS[case.model]
    rng = torch.Generator(device).manual_seed(zlib.crc32(case.batch_key.encode()))
    rows = batch_count(case.tokens) * case.tokens
    x = torch.randn(rows, model.hidden, generator=rng, device=device, dtype=torch.bfloat16)
    scores = 0.5 + torch.rand(rows, model.top_k, generator=rng, device=device)
    weights = scores / scores.sum(1, keepdim=True)
    ids = _draw_routes(case, rows, rng).int()
    # Cloned so that each starts on an aligned address, as a router's outputs do.
    pieces = ([part.clone() for part in whole.split(case.tokens)] for whole in (x, weights, ids))
    return [Batch(*parts) for parts in zip(*pieces, strict=True)]


def _draw_routes(case: Case, rows: int, rng: torch.Generator) -> torch.Tensor:
    model, device = MODELS[case.model], rng.device

    def uniform(columns: int) -> torch.Tensor:
        return torch.rand(rows, columns, generator=rng, device=device)

    if case.routing == "uniform":
        return uniform(model.num_experts).topk(model.top_k).indices
    # Drawing each route's side first makes the shares exact, whatever the popularities.
    skew = TIERS[case.tier].skew
    favoured_count = round(model.num_experts * skew.experts)
    is_favoured = uniform(model.top_k) < skew.routes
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
        for matrix, source in zip(group.matrices, (group.gate, group.gate, group.down), strict=True)
    )
    return Experts(group.ids, gate, up, down)
