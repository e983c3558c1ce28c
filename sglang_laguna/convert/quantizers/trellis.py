"""Trellis encoding through exllamav3's quantizer. No other module imports exllamav3."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import TILE, Exl3Matrix

_BATCH_BYTES = 6 << 30
_MAX_BATCH = 32
# Four matrices of any Laguna shape make whole waves of the search kernel's 256 tiles.
_BATCH_MULTIPLE = 4


@dataclass(frozen=True)
class Task:
    expert: DenseExpert
    hessians: tuple[torch.Tensor, torch.Tensor]
    seed: int


@dataclass(frozen=True)
class Encoded:
    """One expert on the CPU, each matrix a stack of its slices."""

    gate: Exl3Matrix
    up: Exl3Matrix
    down: Exl3Matrix
    error: float  # of the worst matrix, decoded by our own decoder


@dataclass(frozen=True)
class Encoder:
    quantize_batch: Callable[..., Any]
    device: torch.device

    def encode(self, tasks: Sequence[Task], bits: int, slices: int) -> list[Encoded]:
        """Encode each expert as two matrices, gate beside up and then down, and cut those.

        The rotations span 128 channels, so a cut at a multiple of 128 loses nothing. Against
        encoding six pieces, this runs a third of the scale searches and factorizations, and lets
        one slice of down make up for the error of the other.
        """
        fronts = [torch.cat([task.expert.gate, task.expert.up]) for task in tasks]
        backs = [task.expert.down for task in tasks]
        coded = [self._quantize(tasks, side, w, bits) for side, w in enumerate((fronts, backs))]
        results = []
        for task, front, back in zip(tasks, *coded, strict=True):
            pieces = _cut_outputs(front, 2 * slices)
            gate, up, down = pieces[:slices], pieces[slices:], _cut_inputs(back, slices)
            errors = [
                _error(gate.dequantize().flatten(0, 1), task.expert.gate, task.hessians[0]),
                _error(up.dequantize().flatten(0, 1), task.expert.up, task.hessians[0]),
                _error(torch.cat(tuple(down.dequantize()), 1), task.expert.down, task.hessians[1]),
            ]
            worst = torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN
            results.append(Encoded(gate.to("cpu"), up.to("cpu"), down.to("cpu"), worst))
        return results

    def _quantize(
        self, tasks: Sequence[Task], side: int, weights: list[torch.Tensor], bits: int
    ) -> list[Exl3Matrix]:
        # exllamav3 overwrites both the weights and the Hessians, so it gets copies.
        transposed = [weight.mT.clone(memory_format=torch.contiguous_format) for weight in weights]
        hessians = [
            {"H": task.hessians[side].clone(), "count": 1, "finalized": False} for task in tasks
        ]
        arguments = [
            {
                "K": bits,
                "mcg": True,
                "seed": 2 * task.seed + side,
                "devices": [self.device],
                "apply_out_scales": True,
                "no_refit": not weight.any(),  # the refit of a zero matrix is singular
            }
            for task, weight in zip(tasks, weights, strict=True)
        ]
        results = self.quantize_batch(transposed, hessians, arguments)
        if any(argument["q_fallback"] for argument in arguments):
            raise LagunaError("a Hessian is not finite, so the calibration inputs are damaged")
        # exllamav3 gives an input channel without weights a scale of 0.1, and so fills it with
        # noise. NVFP4 rounds the weights of an expert's dead channels to exactly that.
        return [
            Exl3Matrix(t["trellis"], t["suh"] * weight.any(0), t["svh"])
            for weight, (_, t) in zip(weights, results, strict=True)
        ]


def require_encoder() -> None:
    """Fail now if `load_encoder` would, without the minutes that exllamav3's first import takes."""
    if not torch.cuda.is_available():
        raise LagunaError(
            "encoding needs a CUDA GPU and there is none; "
            "--stage calibrate, plan and pack run without one"
        )
    if find_spec("exllamav3") is None:
        raise LagunaError("encoding needs exllamav3: install this package's `convert` extra")


def load_encoder() -> Encoder:
    require_encoder()
    # Its build calls ninja, which is not on PATH unless the virtual environment is active.
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([path, sysconfig.get_path("scripts")])
    try:
        from exllamav3.modules.quant.exl3_lib.quantize import quantize_exl3_batch
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise LagunaError(
            f"exllamav3 did not load (its first import needs nvcc): {cause}"
        ) from error
    return Encoder(quantize_exl3_batch, torch.device("cuda", torch.cuda.current_device()))


def batch_size(hidden: int, width: int) -> int:
    """How many experts to encode at once, from the fp32 copies that the search keeps of each."""
    expert_bytes = 4 * (8 * 3 * hidden * width + 3 * (hidden**2 + width**2))
    fit = min(_MAX_BATCH, _BATCH_BYTES // expert_bytes)
    return max(1, fit - fit % _BATCH_MULTIPLE or fit)


def error_limit(bits: int) -> float:
    """Twice the error that an ideal code of this rate leaves on Gaussian weights."""
    return 2 * 2.0**-bits


def _cut_outputs(matrix: Exl3Matrix, count: int) -> Exl3Matrix:
    trellis = matrix.trellis.unflatten(1, (count, -1)).movedim(1, 0).contiguous()
    return Exl3Matrix(trellis, matrix.suh.repeat(count, 1), matrix.svh.view(count, -1))


def _cut_inputs(matrix: Exl3Matrix, count: int) -> Exl3Matrix:
    trellis = matrix.trellis.view(count, -1, len(matrix.svh) // TILE, matrix.trellis.shape[-1])
    return Exl3Matrix(trellis, matrix.suh.view(count, -1), matrix.svh.repeat(count, 1))


def _error(decoded: torch.Tensor, weight: torch.Tensor, hessian: torch.Tensor) -> torch.Tensor:
    """The relative error of a matrix's output on the inputs behind `hessian`."""
    difference = decoded - weight
    noise = ((difference @ hessian) * difference).sum()
    # Inputs may cancel in the true output, which is no fault of the encoding.
    uncorrelated = weight.square().sum(0) @ hessian.diagonal()
    signal = torch.maximum(((weight @ hessian) * weight).sum(), uncorrelated)
    return (noise.clamp(min=0) / signal.clamp(min=1e-30)).sqrt()
