"""From matrices and their Hessians to EXL3: scale, rotate, run LDLQ over a tile search, check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from sglang_laguna.convert.quantizers.distortion import (
    best_deviation,
    distortion,
    unbiased_distortion,
)
from sglang_laguna.convert.quantizers.hessian import Hessians
from sglang_laguna.convert.quantizers.ldlq import Feedback, feedback, ldlq
from sglang_laguna.convert.quantizers.scales import divided, hidden_scales, intermediate_scales
from sglang_laguna.convert.quantizers.search import TileSearch, wave_size
from sglang_laguna.convert.sources.expert import Side
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import TILE, Exl3Matrix, rotate

_BATCH_BYTES = 6 << 30
_MAX_BATCH = 32
_CPU_TASKS_A_THREAD = 2
# Weakening a matrix weakens its noise too, so a little pays: this share of its distortion.
_SHRINKAGE, _SHRINKAGE_UNDER_3_BITS = 0.15, 0.35
_ROTATED_DAMPING = 0.003  # channels with a scale of zero would leave a Hessian singular


@dataclass(frozen=True)
class Task:
    side: Side
    weight: torch.Tensor  # fp32 [out, in]
    hessians: Hessians
    seed: int
    shared: torch.Tensor | None = None  # the hidden-side vector, if the layer has one
    negligible: float = 0.0  # the error is judged as if the weights were at least this large


@dataclass(frozen=True)
class Encoded:
    matrix: Exl3Matrix  # on the CPU
    error: float  # relative, as our own decoder gives it; of the worse of gate and up


def encode_matrices(tasks: Sequence[Task], encoding: Trellis, search: TileSearch) -> list[Encoded]:
    """Encode matrices of one shape together, which keeps a GPU or many cores busy."""
    prepared = [_Prepared.of(task, encoding) for task in tasks]
    device = tasks[0].weight.device
    values, cells = encoding.codebook.values(device).float(), ring_cells(device)
    positions = cells.argsort()

    def quantize(tiles: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        states = search(tiles.flatten(1)[:, cells] * gain(encoding), encoding)
        return values[states].flatten(1)[:, positions], states

    states = ldlq(
        torch.stack([matrix.inner for matrix in prepared]),
        [matrix.inputs for matrix in prepared],
        [matrix.outputs for matrix in prepared if matrix.outputs],
        quantize,
        wave_size(device),
        TILE * TILE // encoding.codebook.weights_a_state,
    )
    results = []
    for task, matrix, found in zip(tasks, prepared, states, strict=True):
        trellis = pack_states(found, encoding.step_bits)
        coded = Exl3Matrix(trellis, matrix.suh, matrix.svh, encoding.codebook)
        results.append(checked(shrunk(coded, task.side), task))
    return results


def shrunk(matrix: Exl3Matrix, side: Side) -> Exl3Matrix:
    """Through the intermediate-side vector, since the other may be the layer's."""
    factor = shrinkage(matrix.encoding)
    if side == Side.FRONT:
        return replace(matrix, svh=matrix.svh * factor)
    return replace(matrix, suh=matrix.suh * factor)


def shrinkage(encoding: Trellis) -> float:
    return 1 - (_SHRINKAGE_UNDER_3_BITS if encoding.bits < 3 else _SHRINKAGE) * distortion(encoding)


def checked(matrix: Exl3Matrix, task: Task) -> Encoded:
    return Encoded(matrix.to("cpu"), _error(matrix.to(task.weight.device).dequantize(), task))


def batch_size(hidden: int, width: int, device: torch.device) -> int:
    """How many experts to encode at once, from the fp32 copies that LDLQ keeps of a gate and up."""
    expert_bytes = 4 * (7 * 2 * hidden * width + 3 * (hidden**2 + 4 * width**2))
    useful = _MAX_BATCH if device.type == "cuda" else _CPU_TASKS_A_THREAD * torch.get_num_threads()
    return max(1, min(useful, _MAX_BATCH, _BATCH_BYTES // expert_bytes))


def error_limit(bits: float) -> float:
    """Twice the error that an ideal code of this rate leaves on Gaussian weights."""
    return 2 * 2.0**-bits


def ring_cells(device: torch.device) -> torch.Tensor:
    """The row-major cell of a tile at each position of its ring."""
    position = torch.arange(TILE * TILE, device=device)
    t0, t1, t2, t3, t4 = (position >> bit & 1 for bit in range(5))
    return (8 * t1 + 4 * t4 + 2 * t3 + t0) * TILE + 8 * t2 + (position >> 5)


def pack_states(states: torch.Tensor, bits: float) -> torch.Tensor:
    """Each state's newest bits, `[..., steps]`, as a ring of int16 `[..., steps * bits / 16]`."""
    if bits % 1:  # an odd step's state ends with its own bits and those of the step before
        return pack_states(states[..., 1::2], 2 * bits)
    bits = int(bits)
    # Eight steps fill whole bytes. The ring is little-endian words, each read from its top.
    shifts = torch.arange(7, -1, -1, device=states.device)
    runs = ((states % (1 << bits)).long().unflatten(-1, (-1, 8)) << shifts * bits).sum(-1)
    ring = (runs[..., None] >> 8 * shifts[8 - bits :]).to(torch.uint8).flatten(-2)
    return ring.unflatten(-1, (-1, 4)).flip(-1).flatten(-2).view(torch.int16)


def cut_outputs(matrix: Exl3Matrix, count: int) -> Exl3Matrix:
    """A stack of equal runs of the outputs. A cut at a multiple of 128 loses nothing."""
    trellis = matrix.trellis.unflatten(1, (count, -1)).movedim(1, 0).contiguous()
    suh, svh = matrix.suh.repeat(count, 1), matrix.svh.view(count, -1)
    return Exl3Matrix(trellis, suh, svh, matrix.codebook)


def cut_inputs(matrix: Exl3Matrix, count: int) -> Exl3Matrix:
    suh, svh = matrix.suh.view(count, -1), matrix.svh.repeat(count, 1)
    return Exl3Matrix(matrix.trellis.unflatten(0, (count, -1)), suh, svh, matrix.codebook)


@dataclass(frozen=True)
class _Prepared:
    inner: torch.Tensor  # [in, out]
    suh: torch.Tensor
    svh: torch.Tensor
    inputs: Feedback
    outputs: Feedback | None

    @classmethod
    def of(cls, task: Task, encoding: Trellis) -> _Prepared:
        rng, weight = torch.Generator().manual_seed(task.seed), task.side.by_hidden(task.weight)
        hidden = hidden_scales([weight], rng) if task.shared is None else task.shared
        hidden = hidden.to(weight.device)
        own = intermediate_scales(weight, hidden, best_deviation(encoding) / gain(encoding), rng)
        suh, svh = task.side.inputs_and_outputs(hidden, own)
        inputs = rotated_feedback(task.hessians.inputs, suh)
        outputs = (
            None if task.hessians.outputs is None else rotated_feedback(task.hessians.outputs, svh)
        )
        # What the search sees is wider than the weights, by the errors that are fed back into it.
        growth = inputs.growth * (outputs.growth if outputs else 1)
        own = own * (1 + unbiased_distortion(encoding) * (growth - 1)) ** 0.5
        suh, svh = task.side.inputs_and_outputs(hidden, own)
        scaled = divided(divided(task.weight, suh.float()).mT, svh.float())
        return cls(rotate(rotate(scaled.mT).mT), suh, svh, inputs, outputs)


def gain(encoding: Trellis) -> float:
    """The nearest code is shorter than its tile, by the share that it leaves as error.

    That would weaken every expert alike, and such errors add up over a model where noise does
    not. So the search aims too far by this factor, and the error keeps no trace of the weights.
    """
    return 1 + unbiased_distortion(encoding)


def rotated_feedback(hessian: torch.Tensor, scales: torch.Tensor) -> Feedback:
    scales = divided(scales.float(), scales.abs().max().float())
    rotated = rotate(rotate(hessian * scales * scales[:, None]).mT)
    mean = rotated.diagonal().mean()
    rotated.diagonal().add_(torch.where(mean == 0, 1, _ROTATED_DAMPING * mean))
    return feedback(rotated)


def _error(decoded: torch.Tensor, task: Task) -> float:
    inputs, outputs = task.hessians

    def losses(matrix: torch.Tensor) -> torch.Tensor:
        return ((matrix @ inputs) * (matrix if outputs is None else outputs @ matrix)).sum(1)

    # Inputs may cancel in the true output, which is no fault of the encoding.
    uncorrelated = (task.weight.square() + task.negligible**2) @ inputs.diagonal()
    if outputs is not None:
        uncorrelated *= outputs.diagonal()
    by_output = torch.stack([losses(decoded - task.weight), losses(task.weight), uncorrelated])
    noise, *signals = by_output.view(3, task.side.matrices, -1).sum(2)
    return (noise.clamp(min=0) / torch.maximum(*signals).clamp(min=1e-30)).sqrt().max().item()
