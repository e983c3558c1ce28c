"""The batches that a layer is timed on, and the least time that they could take."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from sglang_laguna.bench.gpu import Gpu
from sglang_laguna.formats.experts import LayerWeights

Routing = Callable[[int, torch.Generator], torch.Tensor]  # the experts of this many rows


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor  # bfloat16 [rows, hidden]
    weights: torch.Tensor  # float32 [rows, top_k]
    ids: torch.Tensor  # int32 [rows, top_k]


def batch_count(tokens: int) -> int:
    """Small batches differ most in which encodings they meet, so they get the most draws."""
    if tokens > 8192:
        return 1
    return 32 if tokens <= 16 else 8 if tokens <= 256 else 4 if tokens <= 1024 else 2


def draw_batches(
    tokens: int, hidden: int, top_k: int, routing: Routing, rng: torch.Generator
) -> list[Batch]:
    rows = batch_count(tokens) * tokens
    x = torch.randn(rows, hidden, generator=rng, device=rng.device, dtype=torch.bfloat16)
    scores = 0.5 + torch.rand(rows, top_k, generator=rng, device=rng.device)
    weights = scores / scores.sum(1, keepdim=True)
    ids = routing(rows, rng).int()
    # Cloned so that each starts on an aligned address, as a router's outputs do.
    pieces = ([part.clone() for part in whole.split(tokens)] for whole in (x, weights, ids))
    return [Batch(*parts) for parts in zip(*pieces, strict=True)]


def uniform_routing(num_experts: int, top_k: int) -> Routing:
    def draw(rows: int, rng: torch.Generator) -> torch.Tensor:
        return torch.rand(rows, num_experts, generator=rng, device=rng.device).topk(top_k).indices

    return draw


def copy_count(layer: LayerWeights, top_k: int, fewest_tokens: int, l2_bytes: int) -> int:
    """Enough copies of a layer that twice the size of L2 is read between two uses of one."""
    bytes_a_call = top_k * _expert_bytes(layer).double().mean().item()
    needed = 1 + math.ceil(2 * l2_bytes / bytes_a_call)
    # A power of two divides the number of batches, so the rotation carries over replays.
    return min(1 << (needed - 1).bit_length(), batch_count(fewest_tokens))


def floors_us(layer: LayerWeights, batches: Sequence[Batch], gpu: Gpu) -> tuple[float, float]:
    """To read the routed experts and the input once and write the output; and for the MMAs."""
    sizes = _expert_bytes(layer)
    read = sum(sizes[batch.ids.cpu().unique()].sum().item() for batch in batches) / len(batches)
    traffic = read + 2 * batches[0].x.nbytes
    # Under uneven TP some experts are narrower than the layer.
    channels = sum(len(group.ids) * group.width for group in layer.groups) / layer.num_experts
    flops = 2 * 3 * batches[0].ids.numel() * layer.hidden * channels
    return 1e6 * traffic / gpu.bytes_per_second, 1e6 * flops / gpu.flops_per_second


def _expert_bytes(layer: LayerWeights) -> torch.Tensor:
    """The stored size of each expert, by id, on the CPU."""
    sizes = torch.zeros(layer.num_experts, dtype=torch.int64)
    for group in layer.groups:
        total = sum(tensor.nbytes for tensor in group.tensors)
        sizes[list(group.ids)] += total // len(group.ids)
    return sizes
