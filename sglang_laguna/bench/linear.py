"""Random packed linears: checked against their decoded weights, then timed."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice

import torch

from sglang_laguna.bench import accuracy
from sglang_laguna.bench.gpu import Gpu
from sglang_laguna.bench.layer import Timing
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.environment import wants_packed_linears
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.linear import LinearWeights, join_outputs, trellis_linear
from sglang_laguna.formats.synthetic import random_exl3
from sglang_laguna.ops.linear import packed_linear, prepare_linear
from sglang_laguna.ops.tolerance import OVERALL_LIMIT

# The inputs, and each stored matrix's outputs, in a layer with sliding attention.
LAGUNA_S_LINEARS = {
    "qkv": (3072, (9216, 1024, 1024)),
    "o": (9216, (3072,)),
    "shared_gate_up": (3072, (1024, 1024)),
    "shared_down": (1024, (3072,)),
    "head": (3072, (100352,)),
}
_FEWEST_CALLS = 16


def copy_count(nbytes: int, gpu: Gpu) -> int:
    """Enough copies that twice the size of L2 is read between two uses of one."""
    return 1 + math.ceil(2 * gpu.l2_bytes / nbytes)


def calls_a_graph(tokens: int, copies: int) -> int:
    """Whole turns through the copies, and for short calls enough to hide the graph's own start."""
    return copies * (math.ceil(_FEWEST_CALLS / copies) if tokens <= 512 else 1)


def linear_encodings(checkpoint: Checkpoint | None) -> frozenset[Trellis]:
    """Those that a server would keep packed; without a checkpoint, a stock pack's."""
    if checkpoint:
        return checkpoint.linear_encodings
    return frozenset(Trellis(bits, MUL1) for bits in (4, 6) if wants_packed_linears())


def linear_with(encodings: Collection[Trellis], hidden: int, device: torch.device) -> LinearWeights:
    """A fused module with a square matrix in each encoding."""
    rng = torch.Generator(device).manual_seed(0)
    matrices = (random_exl3((), hidden, hidden, it, rng) for it in sorted(encodings, key=str))
    return fused(matrices)


def fused(matrices: Iterable[Exl3Matrix]) -> LinearWeights:
    return join_outputs([trellis_linear(it, len(it.svh), len(it.suh)) for it in matrices])


def measure(weights: LinearWeights, gpu: Gpu, counts: Sequence[int]) -> Iterator[Timing]:
    copies = [prepare_linear(weights, gpu.device) for _ in range(copy_count(weights.nbytes, gpu))]
    decoded, rng = weights.dequantize(device=gpu.device), torch.Generator(gpu.device).manual_seed(0)
    for tokens in counts:
        x = torch.randn(tokens, weights.inputs, generator=rng, device=gpu.device).bfloat16()
        traffic = weights.nbytes + 2 * tokens * (weights.inputs + weights.outputs)
        flops = 2 * tokens * decoded.numel()
        floors = 1e6 * traffic / gpu.bytes_per_second, 1e6 * flops / gpu.flops_per_second
        turns = islice(cycle(copies), calls_a_graph(tokens, len(copies)))
        outputs = gpu.capture([partial(packed_linear, x, linear) for linear in turns])
        expected = (accuracy.sample(x).float() @ decoded.T).repeat(2, 1)
        try:
            error = accuracy.check([outputs[0], outputs[-1]], expected, OVERALL_LIMIT)
        except accuracy.WrongOutput as wrong:
            yield Timing(tokens, "linear", *floors, failure=str(wrong))
        else:
            yield Timing(tokens, "linear", *floors, gpu.time(), error)
