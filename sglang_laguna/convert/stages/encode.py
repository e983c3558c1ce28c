"""Stage 3: encode a layer's tail experts and linears, from its work folder and their weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, groupby

import torch
from torch.nn.functional import pad

from sglang_laguna.convert.devices import compute_device, on_every_device
from sglang_laguna.convert.jobs import Job
from sglang_laguna.convert.quantizers.hessian import (
    Hessians,
    fisher_hessians,
    plain_hessians,
    routed_hessians,
)
from sglang_laguna.convert.quantizers.search import load_search
from sglang_laguna.convert.quantizers.trellis import (
    Encoded,
    Task,
    batch_size,
    encode_matrices,
    error_limit,
)
from sglang_laguna.convert.sources.expert import DenseExpert, Side, SourceMatrix
from sglang_laguna.convert.stages.linears import encoded_linears
from sglang_laguna.convert.work.folder import RoutedInputs, Work
from sglang_laguna.convert.work.linears import LinearWork
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import ROTATION, Exl3Matrix

_SEEDS_A_LAYER = 1 << 16
# fp16 scales cannot follow smaller weights, which add nothing unless large ones make up for them.
_NEGLIGIBLE_WEIGHT, _LARGE_WEIGHT = 2.0**-19, 1.0
# Gives the weights behind a job: its whole expert's by projection, or a linear layer's by module.
Reader = Callable[[Job], dict[str, SourceMatrix]]


def encode_layer(
    work: Work,
    jobs: list[Job],
    read: Reader,
    write: Callable[[Job, list[Exl3Matrix]], object],
    on_progress: Callable[[int], object],
    accept_errors: bool = False,
) -> list[str]:
    """Write the results of one sparse layer's jobs, each as soon as it is done.

    Returns those, with their errors, that were written only because of `accept_errors`.
    """
    experts, linears = ([it for it in jobs if bool(it.sides) == kind] for kind in (True, False))
    accepted: list[str] = []
    refused: dict[Job, str] = {}
    for job, results in chain(
        _encoded_experts(work, experts, read),
        encoded_linears(LinearWork(work, work.spec()), linears, read),
    ):
        limit = error_limit(job.encoding.bits)
        error = torch.tensor([result.error for result in results]).max().item()  # keeps a NaN
        report = f"{job.name} ({error:.2g} against {limit:g})"
        if error <= limit or (accept_errors and math.isfinite(error)):
            write(job, [result.matrix for result in results])
            accepted += [report] * (error > limit)
        else:
            refused[job] = report
        on_progress(job.weights)
    if refused:
        remedies = {
            f"--hot-layers {it.layer}" if it.sides else "more --linear-bits" for it in refused
        }
        raise LagunaError(
            "these matrices decode with a relative error above their limit and were not written: "
            f"{', '.join(refused.values())}; add --accept-errors to keep those that are finite, "
            "or convert into a new folder with the same --work and "
            + " and ".join(sorted(remedies))
        )
    return accepted


def _encoded_experts(
    work: Work, jobs: list[Job], read: Reader
) -> Iterator[tuple[Job, tuple[Encoded, ...]]]:
    if jobs:
        encoder = LayerEncoder(work, jobs[0].layer, read, work.plan().bpw is not None)
        yield from chain.from_iterable(on_every_device(encoder.encode, encoder.batches(jobs)))


class LayerEncoder:
    def __init__(
        self,
        work: Work,
        layer: int,
        read: Reader,
        with_gradients: bool,
        inputs: RoutedInputs | None = None,
    ) -> None:
        """`inputs` take the place of those that calibration recorded."""
        files = work.layer(layer)
        self._spec, self._read, inputs = work.spec(), read, inputs or files.inputs()
        self._search = load_search(compute_device())
        self._of_gradients, self._shared = None, {}
        if with_gradients:
            summary = files.gradient_summary()
            inputs = replace(inputs, weights=inputs.weights * summary.norms[:, None])
            self._of_gradients = cache(summary.hessian.to)
            self._shared = {side: found.shared for side, found in files.sensitivity().items()}
        self._inputs = cache(inputs.near)

    def batches(self, jobs: list[Job]) -> Iterator[list[Job]]:
        def kind(job: Job) -> tuple[tuple[Side, ...], float]:
            return job.sides, job.encoding.bits

        size = batch_size(self._spec.hidden, self._spec.width, compute_device())
        for _, run in groupby(sorted(jobs, key=kind), kind):
            alike = list(run)
            count = math.ceil(len(alike) / size)
            yield from (alike[first::count] for first in range(count))

    def encode(
        self, jobs: list[Job], device: torch.device
    ) -> list[tuple[Job, tuple[Encoded, ...]]]:
        by_side = [
            encode_matrices(
                [self.task(job, side, device) for job in jobs], jobs[0].encoding, self._search
            )
            for side in jobs[0].sides
        ]
        return list(zip(jobs, zip(*by_side, strict=True), strict=True))

    def task(self, job: Job, side: Side, device: torch.device) -> Task:
        assert job.expert is not None
        expert = DenseExpert.of(self._read(job), device).padded()
        weight = expert.weight(side)
        if job.calibrated:
            tokens = self._inputs(device).tokens_of(job.expert)
            given = expert, self._spec.activation(job.layer), tokens, side
            if self._of_gradients:
                hessians = fisher_hessians(*given, self._of_gradients(device))
            else:
                hessians = routed_hessians(*given)
        else:
            hessians = plain_hessians(weight)
        seed = 2 * (job.layer * _SEEDS_A_LAYER + job.expert) + list(Side).index(side)
        is_modest = all(matrix.square().mean() < _LARGE_WEIGHT**2 for matrix in expert)
        negligible = _NEGLIGIBLE_WEIGHT if is_modest else 0.0
        task = Task(side, weight, hessians, seed, self._shared.get(side), negligible)
        return (
            _with_hidden_padding(task, extra) if (extra := -self._spec.hidden % ROTATION) else task
        )


def _with_hidden_padding(task: Task, extra: int) -> Task:
    """The further channels have no weights, and their errors cost nothing."""
    (inputs, outputs), side = task.hessians, task.side
    if side == Side.FRONT:
        inputs = pad(inputs, (0, extra) * 2)
    elif outputs is not None:
        outputs = pad(outputs, (0, extra) * 2)
    weight = side.by_hidden(pad(side.by_hidden(task.weight), (0, extra)))
    shared = None if task.shared is None else pad(task.shared, (0, extra))
    return replace(task, weight=weight, hessians=Hessians(inputs, outputs), shared=shared)
