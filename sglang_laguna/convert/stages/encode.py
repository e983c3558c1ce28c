"""Stage 3: encode a layer's tail experts, from its work folder and their weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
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
from sglang_laguna.convert.sources.expert import DenseExpert, Side, SourceExpert, activation_of
from sglang_laguna.convert.work.folder import RoutedInputs, Work
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.models.spec import ModelSpec

_SEEDS_A_LAYER = 1 << 16
# fp16 scales cannot follow smaller weights, which add nothing unless large ones make up for them.
_NEGLIGIBLE_WEIGHT, _LARGE_WEIGHT = 2.0**-19, 1.0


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
    read_expert: Callable[[int], SourceExpert],
    write: Callable[[Job, list[Exl3Matrix]], object],
    on_progress: Callable[[int], object],
    accept_errors: bool = False,
) -> list[str]:
    """Write the results of one layer's jobs, each as soon as its batch is done.

    Returns the experts, with their errors, that were written only because of `accept_errors`.
    """
    layer, verdicts = jobs[0].layer, Verdicts(accept_errors)
    encoder = LayerEncoder(work, layer, read_expert, with_gradients=work.plan().bpw is not None)
    for done in on_every_device(encoder.encode, encoder.batches(jobs)):
        for job, results in done:
            if verdicts.keeps(str(job.expert), job.encoding, results):
                write(job, [result.matrix for result in results])
            on_progress(job.matrices)
    remedy = f"--hot-layers {layer}"
    return verdicts.conclude(f"in layer {layer}, these experts", remedy)


class Verdicts:
    """Holds each encoded matrix against the error limit of its rate."""

    def __init__(self, accept_errors: bool) -> None:
        self._accept_errors = accept_errors
        self._accepted: list[str] = []
        self._failures: list[str] = []

    def keeps(self, name: str, encoding: Trellis, results: Sequence[Encoded]) -> bool:
        limit = error_limit(int(encoding.bits))
        error = torch.tensor([result.error for result in results]).max().item()  # keeps a NaN
        if error <= limit:
            return True
        is_accepted = self._accept_errors and math.isfinite(error)
        report = f"{name} ({error:.2g} against {limit:g})"
        (self._accepted if is_accepted else self._failures).append(report)
        return is_accepted

    def conclude(self, what: str, remedy: str) -> list[str]:
        """Raise if any was refused, or else return those that were accepted over the limit."""
        if self._failures:
            raise LagunaError(
                f"{what} decode with a relative error above their limit and were not written: "
                f"{', '.join(self._failures)}; add --accept-errors to keep those that are finite, "
                f"or convert into a new folder with the same --work and {remedy}"
            )
        return self._accepted


class LayerEncoder:
    def __init__(
        self,
        work: Work,
        layer: int,
        read_expert: Callable[[int], SourceExpert],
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
        is_modest = all(matrix.square().mean() < _LARGE_WEIGHT**2 for matrix in expert)
        negligible = _NEGLIGIBLE_WEIGHT if is_modest else 0.0
        return Task(side, weight, hessians, seed, self._shared.get(side), negligible)
