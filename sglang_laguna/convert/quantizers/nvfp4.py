"""Quantizing a 16-bit expert to NVFP4, with compressed-tensors."""

from __future__ import annotations

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.formats.nvfp4 import GROUP, Nvfp4Matrix

_WEIGHTS = preset_name_to_scheme("NVFP4A16", []).weights


def quantize_expert(expert: DenseExpert) -> dict[str, Nvfp4Matrix]:
    """Gate and up share a global scale, because stock kernels run them as one matrix."""
    front = global_scale(torch.maximum(expert.gate.abs().max(), expert.up.abs().max()))
    return {
        "gate": _quantize(expert.gate, front),
        "up": _quantize(expert.up, front),
        "down": _quantize(expert.down, global_scale(expert.down.abs().max())),
    }


def global_scale(peak: torch.Tensor) -> torch.Tensor:
    """The divisor that maps `peak` to the largest value that a code and its scale can hold."""
    return generate_gparam(-peak, peak)


def _quantize(weight: torch.Tensor, divisor: torch.Tensor) -> Nvfp4Matrix:
    low, high = weight.unflatten(-1, (-1, GROUP)).aminmax(dim=-1)
    scales, _ = calculate_qparams(low, high, _WEIGHTS, global_scale=divisor)
    values = quantize(weight, scales, zero_point=None, args=_WEIGHTS, global_scale=divisor)
    matrix = Nvfp4Matrix(pack_fp4_to_uint8(values), scales.to(torch.float8_e4m3fn), 1 / divisor[0])
    return matrix.to("cpu")
