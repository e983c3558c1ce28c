"""Quantizing a 16-bit expert to NVFP4: plainly rounded, or compensated for its inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from sglang_laguna.convert.quantizers.hessian import Hessians
from sglang_laguna.convert.quantizers.ldlq import upper_root
from sglang_laguna.convert.sources.expert import DenseExpert, Side
from sglang_laguna.formats.nvfp4 import GROUP, Nvfp4Matrix

_WEIGHTS = preset_name_to_scheme("NVFP4A16", []).weights
_LARGEST_CODE, _LARGEST_SCALE, _SMALLEST_SCALE = 6.0, 448.0, 2.0**-9
# Where a block's largest weight may land among the codes, whose last steps are 3, 4 and 6.
_PEAK_PLACES = (6.0, 6.6, 5.5, 5.0, 4.3, 4.0)
_EXPONENT_BITS = 0x7F800000


def round_expert(expert: DenseExpert) -> dict[str, Nvfp4Matrix]:
    """Gate and up share a global scale, because stock kernels run them as one matrix."""
    assert expert.gate is not None
    front = global_scale(torch.maximum(expert.gate.abs().max(), expert.up.abs().max()))
    return {
        "gate": _round(expert.gate, front),
        "up": _round(expert.up, front),
        "down": _round(expert.down, global_scale(expert.down.abs().max())),
    }


def compensate_experts(
    experts: Sequence[DenseExpert], hessians: dict[Side, list[Hessians]]
) -> list[dict[str, Nvfp4Matrix]]:
    fronts, downs = (
        _gptq([expert.weight(side) for expert in experts], [h.inputs for h in hessians[side]])
        for side in Side
    )
    results = []
    for front, down in zip(fronts, downs, strict=True):
        halves = zip(front.codes.chunk(2), front.scales.chunk(2), strict=True)
        gate, up = (Nvfp4Matrix(c.clone(), s.clone(), front.multiplier.clone()) for c, s in halves)
        results.append({"gate": gate, "up": up, "down": down})
    return results


def global_scale(peak: torch.Tensor) -> torch.Tensor:
    """The divisor that maps `peak` to the largest value that a code and its scale can hold."""
    return generate_gparam(-peak, peak)


def _round(weight: torch.Tensor, divisor: torch.Tensor) -> Nvfp4Matrix:
    low, high = weight.unflatten(-1, (-1, GROUP)).aminmax(dim=-1)
    scales, _ = calculate_qparams(low, high, _WEIGHTS, global_scale=divisor)
    values = quantize(weight, scales, zero_point=None, args=_WEIGHTS, global_scale=divisor)
    matrix = Nvfp4Matrix(pack_fp4_to_uint8(values), scales.to(torch.float8_e4m3fn), 1 / divisor[0])
    return matrix.to("cpu")


def _gptq(weights: list[torch.Tensor], hessians: list[torch.Tensor]) -> list[Nvfp4Matrix]:
    """Round one input channel at a time, each making up for the errors of those before it."""
    room = _LARGEST_CODE / min(_PEAK_PLACES)
    divisors = torch.stack([global_scale(weight.abs().max() * room) for weight in weights])
    wanted = torch.stack([weight.mT for weight in weights]) * divisors[:, None]
    roots = torch.stack([upper_root(hessian).mT for hessian in hessians])
    pivots = roots.diagonal(dim1=1, dim2=2)[..., None].clone()
    feedback = roots.div_(pivots)
    errors, values, scales = torch.empty_like(wanted), torch.empty_like(wanted), []
    for start in range(0, wanted.shape[1], GROUP):
        end = start + GROUP
        block = wanted[:, start:end].baddbmm(feedback[:, start:end, :start], errors[:, :start])
        scale = _best_scale(block, pivots[:, start:end])
        for channel in range(start, end):
            values[:, channel] = _nearest_code(block[:, channel - start] / scale)
            errors[:, channel] = wanted[:, channel] - values[:, channel] * scale
            block.addcmul_(feedback[:, start:end, channel, None], errors[:, channel, None])
        scales.append(scale)
    stored = torch.stack(scales, 2).to(torch.float8_e4m3fn)
    return [
        Nvfp4Matrix(pack_fp4_to_uint8(value.mT.contiguous()), scale, 1 / divisor[0]).to("cpu")
        for value, scale, divisor in zip(values, stored, divisors, strict=True)
    ]


def _best_scale(block: torch.Tensor, pivots: torch.Tensor) -> torch.Tensor:
    """For each output channel of `[count, 16, out]`, the scale that costs least."""
    peak = block.abs().amax(1, keepdim=True)
    scales = torch.stack([peak / place for place in _PEAK_PLACES])
    scales = scales.clamp(_SMALLEST_SCALE, _LARGEST_SCALE).to(torch.float8_e4m3fn).float()
    losses = [((_nearest_code(block / s) * s - block) * pivots).square().sum(1) for s in scales]
    return scales[:, :, 0].gather(0, torch.stack(losses).min(0, keepdim=True).indices)[0]


def _nearest_code(x: torch.Tensor) -> torch.Tensor:
    """Codes are 0.5 apart below 2, then 1 below 4, then 2."""
    step = (x.abs().clamp_(1, 4).view(torch.int32) & _EXPONENT_BITS).view(torch.float32) / 2
    return (x / step).round_().mul_(step).clamp_(-_LARGEST_CODE, _LARGEST_CODE)
