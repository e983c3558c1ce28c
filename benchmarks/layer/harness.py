"""The measuring loop: build each runner, check each of its variants, then time it."""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch

from benchmarks.layer.cases import MODELS, Case
from benchmarks.layer.events import (
    Absent,
    Event,
    Failed,
    Fatal,
    Finished,
    Floors,
    Machine,
    Started,
    Step,
    Task,
    Timed,
)
from benchmarks.layer.inputs import clone_weights, make_batches, make_weights
from benchmarks.layer.runners import RUNNERS
from benchmarks.layer.runners.base import Adapter, Variant
from sglang_laguna.bench import accuracy
from sglang_laguna.bench.gpu import Gpu
from sglang_laguna.bench.versions import versions
from sglang_laguna.bench.workload import Batch, copy_count, floors_us
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.options import MoeOptions


class _Question(NamedTuple):
    """What fixes the right answer: cases that ask the same are the same work."""

    form: str
    batch_key: str
    int8: bool


class Harness:
    def __init__(self, gpu: Gpu, emit: Callable[[Event], None], fatal: Fatal) -> None:
        self._gpu, self._emit, self._fatal = gpu, emit, fatal
        self._shape: tuple[str, int] | None = None
        # By format: a tier's name, or "nvfp4" for the layer that has no tail.
        self._weights: dict[str, LayerWeights] = {}
        self._expected: dict[_Question, torch.Tensor] = {}
        self._batches: dict[str, list[Batch]] = {}
        self._timed: dict[tuple[str, str | None, _Question], Timed] = {}
        self._floored: set[Case] = set()

    def run(self, tasks: Sequence[Task]) -> None:
        gpu = self._gpu
        self._emit(Machine(gpu.name, versions(), gpu.bytes_per_second, gpu.flops_per_second))
        for task in tasks:
            setup = Step(task.runner, task.cases)
            self._attempt(setup, partial(self._run_task, task))
            gpu.release()
            self._emit(Finished(task))

    def _run_task(self, task: Task) -> None:
        runner, cases = RUNNERS[task.runner], task.cases
        module, name = runner.adapter.split(":")
        try:
            build = getattr(importlib.import_module(module), name)
        except ModuleNotFoundError as error:
            if (error.name or "").split(".")[0] not in runner.packages:
                raise
            self._emit(Absent(task.runner, f"{error.name} is not installed"))
            return
        self._load_inputs(cases)
        form = cases[0].tier if runner.hybrid else "nvfp4"
        weights = self._layer(cases[0], runner.hybrid)
        top_k, fewest = MODELS[cases[0].model].top_k, min(case.tokens for case in cases)
        count = copy_count(weights, top_k, fewest, self._gpu.l2_bytes)
        copies = (clone_weights(weights) for _ in range(count))
        adapter: Adapter = build(copies, cases)
        variants = {case: found for case in cases if (found := adapter.variants(case))}
        questions = {case: _Question(form, case.batch_key, runner.int8) for case in variants}
        if new := [
            each for each in dict.fromkeys(questions.values()) if each not in self._expected
        ]:
            options = MoeOptions(int8=runner.int8)
            batches = [self._batches[question.batch_key] for question in new]
            self._expected.update(
                zip(new, accuracy.expected_rows(weights, batches, options), strict=True)
            )
        for case, question in questions.items():
            for label, variant in variants[case].items():
                step = Step(task.runner, (case,), label)
                self._attempt(step, partial(self._measure, step, variant, question))
                self._emit(Started(Step(task.runner, cases)))

    def _measure(self, step: Step, variant: Variant, question: _Question) -> None:
        work = (step.runner, step.variant, question)
        if work not in self._timed:
            pairs = zip(cycle(variant.calls), self._batches[question.batch_key])
            outputs = self._gpu.capture([partial(call, batch) for call, batch in pairs])
            error = accuracy.check(
                outputs, self._expected[question], RUNNERS[step.runner].tolerance
            )
            memory = variant.workspace_bytes, variant.resident_bytes
            self._timed[work] = Timed(step, self._gpu.time(), error, *memory)
        self._emit(replace(self._timed[work], step=step))

    def _attempt(self, step: Step, action: Callable[[], None]) -> None:
        if reason := self._fatal.get((step.runner, step.variant)):
            self._emit(Failed(step, reason))
            return
        self._emit(Started(step))
        try:
            action()
        except Exception as error:
            if not isinstance(error, accuracy.WrongOutput):
                traceback.print_exc()
            self._gpu.raise_if_broken()
            self._emit(Failed(step, f"{type(error).__name__}: {error}".splitlines()[0]))

    def _load_inputs(self, cases: Sequence[Case]) -> None:
        if (shape := (cases[0].model, cases[0].tp)) != self._shape:
            self._shape, self._weights, self._expected, self._batches = shape, {}, {}, {}
        for case in cases:
            if case.batch_key not in self._batches:
                self._batches[case.batch_key] = make_batches(case, self._gpu.device)
            if case not in self._floored:
                self._floored.add(case)
                layer, batches = self._layer(case, hybrid=True), self._batches[case.batch_key]
                self._emit(Floors(case, *floors_us(layer, batches, self._gpu), layer.nbytes))

    def _layer(self, case: Case, hybrid: bool) -> LayerWeights:
        form = case.tier if hybrid else "nvfp4"
        if form not in self._weights:
            self._weights[form] = make_weights(case, hybrid, self._gpu.device)
        return self._weights[form]
