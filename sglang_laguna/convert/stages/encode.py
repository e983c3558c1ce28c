"""Stage 3: encode a layer's tail experts, from its work folder and their weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import NamedTuple

import torch

from sglang_laguna.convert.devices import compute_device, on_every_device
from sglang_laguna.convert.quantizers.hessian import (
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
from sglang_laguna.convert.sources.expert import DenseExpert, Side, StoredExpert, activation_of
from sglang_laguna.convert.work.folder import RoutedInputs, Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.models.spec import ModelSpec

_SEEDS_A_LAYER = 1 << 16


class Job(NamedTuple):
    """What goes into one file."""

    layer: int
    expert: int
    sides: tuple[Side, ...]
    encoding: Trellis
    calibrated: bool

    @property
    def matrices(self) -> int:
        return sum(side.matrices for side in self.sides)

    def nbytes(self, spec: ModelSpec) -> int:
        hidden, width = spec.hidden, spec.padded_width
        matrix = int(hidden * width * self.encoding.bits) // 8 + 2 * (hidden + width)
        return matrix * self.matrices


def encode_layer(
    work: Work,
    jobs: list[Job],
    read_expert: Callable[[int], StoredExpert],
    write: Callable[[Job, list[Exl3Matrix]], object],
    on_progress: Callable[[int], object],
    accept_errors: bool = False,
) -> list[str]:
    """Write the results of one layer's jobs, each as soon as its batch is done.

    Returns the experts, with their errors, that were written only because of `accept_errors`.
    """
    layer, accepted, failures = jobs[0].layer, [], []
    encoder = LayerEncoder(work, layer, read_expert, with_gradients=work.plan().bpw is not None)
    for done in on_every_device(encoder.encode, encoder.batches(jobs)):
        for job, results in done:
            limit = error_limit(int(job.encoding.bits))
            error = torch.tensor([result.error for result in results]).max().item()  # keeps a NaN
            report = f"{job.expert} ({error:.2g} against {limit:g})"
            if error <= limit or (accept_errors and math.isfinite(error)):
                write(job, [result.matrix for result in results])
                accepted += [report] if error > limit else []
            else:
                failures.append(report)
            on_progress(job.matrices)
    if failures:
        raise LagunaError(
            f"in layer {layer}, these experts decode with a relative error above their limit and "
            f"were not written: {', '.join(failures)}; add --accept-errors to keep those that are "
            f"finite, or convert into a new folder with --hot-layers {layer}"
        )
    return accepted


class LayerEncoder:
    def __init__(
        self,
        work: Work,
        layer: int,
        read_expert: Callable[[int], StoredExpert],
        with_gradients: bool,
        inputs: RoutedInputs | None = None,
    ) -> None:
        """`inputs` take the place of those that calibration recorded."""
        files = work.layer(layer)
        self._spec, self._read_expert, inputs = work.spec(), read_expert, inputs or files.inputs()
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
        expert = DenseExpert.of(self._read_expert(job.expert), device).padded()
        weight = expert.weight(side)
        if job.calibrated:
            tokens = self._inputs(device).tokens_of(job.expert)
            given = expert, activation_of(self._spec), tokens, side
            if self._of_gradients:
                hessians = fisher_hessians(*given, self._of_gradients(device))
            else:
                hessians = routed_hessians(*given)
        else:
            hessians = plain_hessians(weight)
        seed = 2 * (job.layer * _SEEDS_A_LAYER + job.expert) + list(Side).index(side)
        return Task(side, weight, hessians, seed, self._shared.get(side))
