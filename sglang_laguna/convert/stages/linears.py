"""The linear layers' share of the stages: recording their inputs, and encoding them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch.nn.functional import pad

from sglang_laguna.convert.devices import on_every_device
from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.quantizers.hessian import Hessians, InputHessian, plain_hessians
from sglang_laguna.convert.quantizers.scales import hidden_scales
from sglang_laguna.convert.quantizers.search import load_search
from sglang_laguna.convert.quantizers.trellis import Encoded, Task, encode_matrices
from sglang_laguna.convert.sources.expert import Side, SourceMatrix, dense
from sglang_laguna.convert.stages.encode import Verdicts
from sglang_laguna.convert.work.linears import LinearWork
from sglang_laguna.formats.exl3 import ROTATION, Exl3Matrix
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


def encode_linears(
    files: LinearWork,
    linears: Sequence[Linear],
    read: Callable[[str], SourceMatrix],
    on_progress: Callable[[int], object],
    accept_errors: bool = False,
) -> list[str]:
    """Write each of one layer's `linears`, and count its weights as it goes.

    Returns those, with their errors, that were written only because of `accept_errors`.
    """
    hessians, verdicts = files.hessians(linears[0].layer), Verdicts(accept_errors)
    runs = (
        (linear, task)
        for linear in linears
        for task in _tasks(linear, read(linear.module), hessians.get(linear.module))
    )
    done: list[Encoded] = []
    for linear, result in on_every_device(_encode, runs):
        done.append(result)
        on_progress(len(result.matrix.suh) * len(result.matrix.svh))
        if sum(len(it.matrix.svh) for it in done) == padded(linear.outputs):
            if verdicts.keeps(linear.module, linear.encoding, done):
                files.write(linear, _joined([it.matrix for it in done]))
            done = []
    return verdicts.conclude("these linear layers", "more --linear-bits")


def _tasks(linear: Linear, stored: SourceMatrix, hessian: torch.Tensor | None) -> Iterator[Task]:
    """One for each run of outputs. Their weights are still in their stored type, on the CPU."""
    weight = stored if isinstance(stored, torch.Tensor) else dense(stored, _CPU)
    extra_outputs, extra_inputs = (-size % ROTATION for size in linear.shape)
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


def _encode(item: tuple[Linear, Task], device: torch.device) -> tuple[Linear, Encoded]:
    linear, task = item
    hessians = Hessians(task.hessians.inputs.to(device))
    task = replace(task, weight=task.weight.to(device).float(), hessians=hessians)
    return linear, encode_matrices([task], linear.encoding, load_search(device))[0]


def _joined(runs: list[Exl3Matrix]) -> Exl3Matrix:
    trellis, svh = torch.cat([it.trellis for it in runs], 1), torch.cat([it.svh for it in runs])
    return replace(runs[0], trellis=trellis, svh=svh)
