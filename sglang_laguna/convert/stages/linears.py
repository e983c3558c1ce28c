"""The linear layers' share of the stages: recording their inputs, and encoding them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

import torch
from torch.nn.functional import pad

from sglang_laguna.convert.devices import on_every_device
from sglang_laguna.convert.jobs import Job, Matrix
from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.quantizers.hessian import Hessians, InputHessian, plain_hessians
from sglang_laguna.convert.quantizers.scales import hidden_scales
from sglang_laguna.convert.quantizers.search import load_search
from sglang_laguna.convert.quantizers.trellis import Encoded, Task, encode_matrices
from sglang_laguna.convert.sources.expert import Side, SourceMatrix, dense
from sglang_laguna.convert.work.linears import LinearWork
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.models.spec import padded

# LDLQ keeps seven fp32 copies. With no Hessian on the outputs, runs of them are independent.
_WEIGHTS_AT_ONCE = 1 << 25
_CPU = torch.device("cpu")


class InputRecorder:
    """Sums the Hessians of some linears, once for all those that read the same tensor."""

    def __init__(self, linears: Iterable[Linear], device: torch.device) -> None:
        self._wanted, self._device = {linear.module for linear in linears}, device
        self._sums: dict[tuple[str, ...], InputHessian] = {}  # by the first reader's modules
        self._first_reader: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._latest: tuple[torch.Tensor | None, tuple[str, ...]] = None, ()

    def __call__(self, modules: tuple[str, ...], x: torch.Tensor) -> None:
        if self._wanted.isdisjoint(modules):
            return
        latest, its_reader = self._latest
        first = self._first_reader.setdefault(modules, its_reader if x is latest else modules)
        self._latest = x, first
        if first == modules:
            self._sums.setdefault(first, InputHessian(self._device)).add(x)

    def results(self) -> dict[tuple[str, ...], torch.Tensor]:
        """By the modules that share each."""
        readers = self._first_reader.items()
        return {
            tuple(m for modules, it in readers if it == first for m in modules): total.result()
            for first, total in self._sums.items()
        }


def encoded_linears(
    files: LinearWork, jobs: Iterable[Job], read: Callable[[Job], Mapping[str, SourceMatrix]]
) -> Iterator[tuple[Job, tuple[Encoded, ...]]]:
    def runs() -> Iterator[tuple[Job, Task]]:
        for layer, some in groupby(jobs, lambda job: job.layer):
            hessians = files.hessians(layer)
            for job in some:
                tasks = _tasks(job.matrices[0], read(job)[job.name], hessians.get(job.name))
                yield from ((job, task) for task in tasks)

    done: list[Encoded] = []
    for job, result in on_every_device(_encode, runs()):
        done.append(result)
        if sum(len(it.matrix.svh) for it in done) == padded(job.matrices[0].outputs):
            yield job, (_joined(done),)
            done = []


def _tasks(linear: Matrix, stored: SourceMatrix, hessian: torch.Tensor | None) -> Iterator[Task]:
    """One for each run of outputs. Their weights are still in their stored type, on the CPU."""
    weight = stored if isinstance(stored, torch.Tensor) else dense(stored, _CPU)
    extra_outputs, extra_inputs = (-size % ROTATION for size in (linear.outputs, linear.inputs))
    weight = pad(weight, (0, extra_inputs, 0, extra_outputs))
    if hessian is None:
        hessians = plain_hessians(weight)
    else:
        hessians = Hessians(pad(hessian, (0, extra_inputs) * 2) if extra_inputs else hessian)
    runs = weight.split(max(1, _WEIGHTS_AT_ONCE // (weight.shape[1] * ROTATION)) * ROTATION)
    seed = zlib.crc32(linear.module.encode())
    suh = hidden_scales((run.float() for run in runs), torch.Generator().manual_seed(seed))
    for number, run in enumerate(runs, 1):
        yield Task(Side.FRONT, run, hessians, seed + number, suh)


def _encode(item: tuple[Job, Task], device: torch.device) -> tuple[Job, Encoded]:
    job, task = item
    hessians = Hessians(task.hessians.inputs.to(device))
    task = replace(task, weight=task.weight.to(device).float(), hessians=hessians)
    return job, encode_matrices([task], job.encoding, load_search(device))[0]


def _joined(runs: list[Encoded]) -> Encoded:
    parts = [run.matrix for run in runs]
    trellis, svh = torch.cat([it.trellis for it in parts], 1), torch.cat([it.svh for it in parts])
    worst = torch.tensor([run.error for run in runs]).max().item()  # keeps a NaN
    return Encoded(replace(parts[0], trellis=trellis, svh=svh), worst)
