"""Seeded random weights and batches, the same for every runner."""

from __future__ import annotations

import zlib
from copy import deepcopy
from dataclasses import dataclass, replace

import torch

from benchmarks.cases import MODELS, PLANNED_ROWS, STORED_SLICES, TIERS, Case
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.synthetic import random_layer

_POPULARITY_SPREAD = 0.75  # deviation of an expert's log-popularity under skewed routing


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor  # bfloat16 [rows, hidden]
    weights: torch.Tensor  # float32 [rows, top_k]
    ids: torch.Tensor  # int32 [rows, top_k]


def make_weights(case: Case, hybrid: bool, device: torch.device) -> LayerWeights:
    """One rank's layer: the case's tier, or with every expert in NVFP4 in the order of its id."""
    model = MODELS[case.model]
    layer = random_layer(
        num_experts=model.num_experts,
        hot_count=case.hot_count if hybrid else model.num_experts,
        hidden=model.hidden,
        width=model.width // case.tp,
        bits=TIERS[case.tier].bits,
        slices=STORED_SLICES // case.tp,
        device=device,
    )
    drawn = layer.groups[0]
    order = _expert_order(case) if hybrid else list(range(model.num_experts))
    # Marlin holds one bf16 global scale for gate and up together.
    shared = drawn.gate.multiplier.bfloat16().float()
    hot = Experts(
        tuple(order[: len(drawn.ids)]),
        replace(drawn.gate, multiplier=shared),
        replace(drawn.up, multiplier=shared.clone()),
        replace(drawn.down, multiplier=drawn.down.multiplier.bfloat16().float()),
    )
    tail = tuple(replace(group, ids=tuple(order[case.hot_count :])) for group in layer.tail)
    return replace(layer, hot=(hot,), tail=tail)


def clone_weights(layer: LayerWeights) -> LayerWeights:
    """The same values at other addresses: one reference checks them all, and no cache can tell."""
    return deepcopy(layer)


def expert_bytes(layer: LayerWeights) -> torch.Tensor:
    """The stored size of each expert, by id, on the CPU."""
    sizes = torch.zeros(layer.num_experts, dtype=torch.int64)
    for tier in layer.groups:
        total = sum(tensor.nbytes for tensor in tier.tensors)
        sizes[list(tier.ids)] = total // len(tier.ids)
    return sizes


def batch_count(tokens: int) -> int:
    """Small batches differ most in how many routes are hot, so they get the most draws."""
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
    # Drawing each route's tier first makes the hot share exact, whatever the popularities.
    is_hot = uniform(model.top_k) < case.hot_share
    normal = torch.randn(model.num_experts, generator=torch.Generator().manual_seed(1))
    popularity = (_POPULARITY_SPREAD * normal).exp().to(device).expand(rows, -1)
    hot, tail = (
        torch.multinomial(part, model.top_k, generator=rng)
        for part in popularity.tensor_split([case.hot_count], dim=1)
    )
    places = torch.where(
        is_hot,
        hot.gather(1, (is_hot.cumsum(1) - 1).clamp(min=0)),
        tail.gather(1, ((~is_hot).cumsum(1) - 1).clamp(min=0)) + case.hot_count,
    )
    return torch.tensor(_expert_order(case), device=device)[places]


def _expert_order(case: Case) -> list[int]:
    """Expert ids in no order; a tier's hot experts are the first of them."""
    rng = torch.Generator().manual_seed(0)
    return torch.randperm(MODELS[case.model].num_experts, generator=rng).tolist()
