"""Encoding and decoding by exllamav3 alone, so that none of our code vouches for itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Tensors = dict[str, torch.Tensor]
# Bits for gate, up and down. The experts take these in turn.
RATES = ((2, 2, 3), (3, 3, 3), (3, 4, 4), (4, 4, 5))
_ROTATION = 128


class Coded(NamedTuple):
    stored: Tensors  # by suffix, as a checkpoint holds them
    decoded: torch.Tensor  # float32 [out, in]


# (weights `[out, in]` of one shape, the inputs of each, bits) -> each weight, coded
Quantizer = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor], int], list[Coded]]


def encode_experts(
    gate_up: torch.Tensor, down: torch.Tensor, x: torch.Tensor, quantize: Quantizer
) -> list[list[Coded]]:
    """Each stacked expert's gate, up and down, calibrated on the layer's inputs `x`."""
    gate, up = gate_up.float().chunk(2, dim=1)
    inner = torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT)
    outer = x.expand(len(gate), -1, -1)
    experts: list[list[Coded]] = [[] for _ in gate]
    for first, rates in enumerate(RATES):
        turn = slice(first, None, len(RATES))
        sides = zip((gate, up, down.float()), (outer, outer, inner), rates, strict=True)
        for weights, inputs, bits in sides:
            coded = quantize(list(weights[turn]), list(inputs[turn]), bits)
            for expert, matrix in zip(experts[turn], coded, strict=True):
                expert.append(matrix)
    return experts


def exllamav3_mul1(
    weights: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], bits: int
) -> list[Coded]:
    from exllamav3.ext import exllamav3_ext
    from exllamav3.modules.quant.exl3_lib import quantize

    device = weights[0].device
    settings = {"K": bits, "mul1": True, "devices": [device], "apply_out_scales": True}
    results = quantize.quantize_exl3_batch(
        [weight.mT.contiguous() for weight in weights],
        [{"H": x.mT @ x, "count": len(x), "finalized": False} for x in inputs],
        [settings | {"seed": seed} for seed in range(len(weights))],
    )
    coded = []
    for weight, (_, stored) in zip(weights, results, strict=True):
        inner = torch.empty(weight.mT.shape, dtype=torch.float16, device=device)
        exllamav3_ext.reconstruct(inner, stored["trellis"], bits, False, True)
        left = quantize.preapply_had_l(inner.float(), _ROTATION) * stored["suh"][:, None]
        decoded = quantize.preapply_had_r(left, _ROTATION) * stored["svh"]
        coded.append(Coded(stored, decoded.mT))
    return coded
