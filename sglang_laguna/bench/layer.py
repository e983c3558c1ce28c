"""One random full-size layer: checked against the reference, then timed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch

from sglang_laguna.bench import accuracy, workload
from sglang_laguna.bench.gpu import Gpu
from sglang_laguna.checkpoint.dummy import DummyLayers
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.formats.encodings import ENCODINGS
from sglang_laguna.formats.experts import LayerWeights, layer_of
from sglang_laguna.formats.synthetic import random_group, with_shared_vectors
from sglang_laguna.ops.cuda import expect_encodings
from sglang_laguna.ops.layer import prepare_layer
from sglang_laguna.ops.moe import build_kernels, hybrid_moe, uses_int8
from sglang_laguna.ops.options import PLAIN, MoeOptions
from sglang_laguna.ops.tolerance import OVERALL_LIMIT
from sglang_laguna.ops.workspace import Workspace

# At the usual sizes these reach the streaming kernel, the short tile and the tall one.
TOKENS = (1, 16, 64, 256, 1024, 4096)
_USUAL_ENCODING = "K3-mul1"


class Sizes(NamedTuple):
    hidden: int
    width: int
    num_experts: int
    top_k: int


LAGUNA_S = Sizes(hidden=3072, width=1024, num_experts=256, top_k=10)


@dataclass(frozen=True)
class Subject:
    name: str
    weights: LayerWeights
    top_k: int
    options: MoeOptions = PLAIN

    def __str__(self) -> str:
        weights = self.weights
        return (
            f"{self.name}: {weights.num_experts} random experts of {weights.hidden} x "
            f"{weights.width}, top {self.top_k}, {'+'.join(sorted(map(str, weights.encodings)))}"
        )


@dataclass(frozen=True)
class Timing:
    tokens: int
    kernels: str
    byte_floor_us: float
    flop_floor_us: float
    us: float | None = None  # a wrong answer is not timed
    error: float | None = None
    failure: str | None = None


def usual_subject(tp_size: int, device: torch.device) -> Subject:
    """Laguna-S as a stock 3-bit pack."""
    model, rng = LAGUNA_S, torch.Generator(device).manual_seed(0)
    width = len(Placement(0, tp_size).channels(model.width))
    experts = range(model.num_experts)
    group = random_group(experts, ENCODINGS[_USUAL_ENCODING], model.hidden, width, rng)
    return Subject("Laguna-S", layer_of(model.num_experts, model.hidden, [group]), model.top_k)


def subject_like(checkpoint: Checkpoint, tp_size: int, device: torch.device) -> Subject:
    """With the forms of the layer that has the most encodings, on the library that serves it."""
    index = max(checkpoint.layers, key=lambda layer: len(checkpoint.encodings_in(layer)))
    weights = DummyLayers(checkpoint).layer(index, Placement(0, tp_size), device).to(device)
    if checkpoint.layout.shares_vectors and weights.tail:
        weights = with_shared_vectors(weights)
    expect_encodings(checkpoint.encodings)
    name = f"{checkpoint.config['model_type']}, layer {index}"
    top_k = min(checkpoint.spec.top_k, weights.num_experts)
    return Subject(name, weights, top_k, checkpoint.options(index))


def measure(subject: Subject, gpu: Gpu, counts: Sequence[int]) -> Iterator[Timing]:
    weights, top_k = subject.weights, subject.top_k
    rng = torch.Generator(gpu.device).manual_seed(0)
    routing = workload.uniform_routing(weights.num_experts, top_k)
    batches = {n: workload.draw_batches(n, weights.hidden, top_k, routing, rng) for n in counts}
    copies = [
        replace(prepare_layer(weights, gpu.device), options=subject.options)
        for _ in range(workload.copy_count(weights, top_k, min(counts), gpu.l2_bytes))
    ]
    path = build_kernels(copies[0], torch.bfloat16)
    workspace = Workspace(copies, max(counts), top_k)
    int8 = {tokens: uses_int8(copies[0], tokens, top_k, subject.options) for tokens in counts}
    expected: dict[int, torch.Tensor] = {}
    for rounds in set(int8.values()):
        alike = [tokens for tokens in counts if int8[tokens] == rounds]
        groups, options = [batches[n] for n in alike], replace(subject.options, int8=rounds)
        expected.update(zip(alike, accuracy.expected_rows(weights, groups, options), strict=True))

    for tokens in counts:
        kernels = f"{path}, int8" if int8[tokens] else path
        timing = Timing(tokens, kernels, *workload.floors_us(weights, batches[tokens], gpu))
        calls = [
            partial(hybrid_moe, batch.x, batch.weights, batch.ids, layer, workspace)
            for layer, batch in zip(cycle(copies), batches[tokens])
        ]
        try:
            error = accuracy.check(gpu.capture(calls), expected[tokens], OVERALL_LIMIT)
        except accuracy.WrongOutput as wrong:
            yield replace(timing, failure=str(wrong))
        else:
            yield replace(timing, us=gpu.time(), error=error)
