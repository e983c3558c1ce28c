"""Random weights in both formats, scaled so that a product keeps its input's magnitude."""

from __future__ import annotations

import torch

from sglang_laguna.formats.exl3 import TILE, Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.nvfp4 import GROUP, Nvfp4Matrix

_MCG_DEVIATION = 1.244
_E2M1_DEVIATION = 2.93


def random_nvfp4(
    stack: tuple[int, ...], inputs: int, outputs: int, rng: torch.Generator
) -> Nvfp4Matrix:
    codes = _random_bytes((*stack, outputs, inputs // 2), rng)
    scales = _uniform((*stack, outputs, inputs // GROUP), 60, 440, rng).to(torch.float8_e4m3fn)
    multiplier = _uniform(stack, 0.7, 1.3, rng) / (273 * _E2M1_DEVIATION * inputs**0.5)
    return Nvfp4Matrix(codes, scales, multiplier)


def random_exl3(
    stack: tuple[int, ...], inputs: int, outputs: int, bits: int, rng: torch.Generator
) -> Exl3Matrix:
    """Every matrix of the stack gets its own `suh` and `svh`, as in published files."""
    trellis = _random_bytes((*stack, inputs // TILE, outputs // TILE, 2 * TILE * bits), rng)
    suh = _signed_scales((*stack, inputs), rng) / (_MCG_DEVIATION * inputs**0.5)
    svh = _signed_scales((*stack, outputs), rng)
    return Exl3Matrix(trellis.view(torch.int16), suh.half(), svh.half())


def random_layer(
    *,
    num_experts: int,
    hot_count: int,
    hidden: int,
    width: int,
    bits: int,
    slices: int = 2,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> LayerWeights:
    """A layer whose hot experts are a random subset, in no order."""
    rng = torch.Generator(device).manual_seed(seed)
    ids = tuple(torch.randperm(num_experts, generator=rng, device=rng.device).tolist())
    hot, tail = None, None
    if hot_count > 0:
        gate, up = (random_nvfp4((hot_count,), hidden, width, rng) for _ in range(2))
        hot = Experts(ids[:hot_count], gate, up, random_nvfp4((hot_count,), width, hidden, rng))
    if hot_count < num_experts:
        stack, channels = (num_experts - hot_count, slices), width // slices
        tail = Experts(
            ids[hot_count:],
            random_exl3(stack, hidden, channels, bits, rng),
            random_exl3(stack, hidden, channels, bits, rng),
            random_exl3(stack, channels, hidden, bits, rng),
        )
    return LayerWeights(num_experts, hidden, width, hot, tail)


def _random_bytes(shape: tuple[int, ...], rng: torch.Generator) -> torch.Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, generator=rng, device=rng.device)


def _uniform(shape: tuple[int, ...], low: float, high: float, rng: torch.Generator) -> torch.Tensor:
    unit = torch.rand(shape, dtype=torch.float32, generator=rng, device=rng.device)
    return low + (high - low) * unit


def _signed_scales(shape: tuple[int, ...], rng: torch.Generator) -> torch.Tensor:
    return _uniform(shape, 0.5, 1.5, rng).copysign(_uniform(shape, -1, 1, rng))
