"""Random weights in every encoding, scaled so that a product keeps its input's magnitude."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from sglang_laguna.formats import mxfp4
from sglang_laguna.formats.encodings import NVFP4, Encoding, Trellis
from sglang_laguna.formats.exl3 import TILE, Exl3Matrix
from sglang_laguna.formats.experts import Experts, LayerWeights, TailGroup, layer_of
from sglang_laguna.formats.mxfp4 import Mxfp4Matrix
from sglang_laguna.formats.nvfp4 import GROUP, Nvfp4Matrix

_E2M1_DEVIATION = 2.93


def random_nvfp4(
    stack: tuple[int, ...], inputs: int, outputs: int, rng: torch.Generator
) -> Nvfp4Matrix:
    codes = _random_bytes((*stack, outputs, inputs // 2), rng)
    scales = _uniform((*stack, outputs, inputs // GROUP), 60, 440, rng).to(torch.float8_e4m3fn)
    multiplier = _uniform(stack, 0.7, 1.3, rng) / (273 * _E2M1_DEVIATION * inputs**0.5)
    return Nvfp4Matrix(codes, scales, multiplier)


def random_mxfp4(
    stack: tuple[int, ...], inputs: int, outputs: int, rng: torch.Generator
) -> Mxfp4Matrix:
    codes = _random_bytes((*stack, outputs, inputs // 2), rng)
    middle = mxfp4.EXPONENT_BIAS - math.log2(_E2M1_DEVIATION * inputs**0.5)
    exponents = _uniform((*stack, outputs, inputs // mxfp4.GROUP), middle - 2, middle + 1, rng)
    return Mxfp4Matrix(codes, exponents.round().to(torch.uint8))


def random_exl3(
    stack: tuple[int, ...], inputs: int, outputs: int, encoding: Trellis, rng: torch.Generator
) -> Exl3Matrix:
    """Every matrix of the stack gets its own `suh` and `svh`, as in published files."""
    tile_bytes = int(2 * TILE * encoding.bits)
    trellis = _random_bytes((*stack, inputs // TILE, outputs // TILE, tile_bytes), rng)
    deviation = round(encoding.codebook.values().double().std().item(), 3)
    suh = _signed_scales((*stack, inputs), rng) / (deviation * inputs**0.5)
    svh = _signed_scales((*stack, outputs), rng)
    return Exl3Matrix(trellis.view(torch.int16), suh.half(), svh.half(), encoding.codebook)


def random_group(
    ids: Sequence[int],
    encodings: Encoding | Sequence[Encoding],
    hidden: int,
    width: int,
    rng: torch.Generator,
    slices: int = 1,
) -> Experts[Any]:
    """`encodings` is one for gate, up and down, or one for each matrix that the experts have."""

    def draw(encoding: Encoding, is_down: bool) -> Any:
        channels = width // slices if isinstance(encoding, Trellis) else width
        sizes = (channels, hidden) if is_down else (hidden, channels)
        if isinstance(encoding, Trellis):
            return random_exl3((len(ids), slices), *sizes, encoding, rng)
        return (random_nvfp4 if encoding == NVFP4 else random_mxfp4)((len(ids),), *sizes, rng)

    *front, down = encodings if isinstance(encodings, Sequence) else [encodings] * 3
    return Experts.of(ids, [*(draw(each, False) for each in front), draw(down, True)])


def with_shared_vectors(layer: LayerWeights) -> LayerWeights:
    """Give all gates and ups one `suh`, and all downs one `svh`."""
    suh, svh = layer.tail[0].matrices[0].suh[0, 0], layer.tail[0].down.svh[0, 0]

    def shared(group: TailGroup) -> TailGroup:
        front = (replace(m, suh=suh.expand_as(m.suh).clone()) for m in group.matrices[:-1])
        down = replace(group.down, svh=svh.expand_as(group.down.svh).clone())
        return Experts.of(group.ids, [*front, down], group.biases)

    return replace(layer, tail=tuple(map(shared, layer.tail)))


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
    """An NVFP4 and mcg layer whose hot experts are a random subset, in no order."""
    rng = torch.Generator(device).manual_seed(seed)
    ids = torch.randperm(num_experts, generator=rng, device=rng.device).tolist()
    hot = random_group(ids[:hot_count], NVFP4, hidden, width, rng)
    tail = random_group(ids[hot_count:], Trellis(bits), hidden, width, rng, slices)
    return replace(layer_of(num_experts, hidden, [hot, tail]), width=width)


def _random_bytes(shape: tuple[int, ...], rng: torch.Generator) -> torch.Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, generator=rng, device=rng.device)


def _uniform(shape: tuple[int, ...], low: float, high: float, rng: torch.Generator) -> torch.Tensor:
    unit = torch.rand(shape, dtype=torch.float32, generator=rng, device=rng.device)
    return low + (high - low) * unit


def _signed_scales(shape: tuple[int, ...], rng: torch.Generator) -> torch.Tensor:
    return _uniform(shape, 0.5, 1.5, rng).copysign(_uniform(shape, -1, 1, rng))
