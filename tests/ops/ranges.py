"""Checks at the ends of fp16's range. Each takes a layer of four experts, and may change it."""

import torch

from tests.ops.cases import random_batch


def rows_far_above_and_below_fp16s_range(path, weights):
    x, router, ids = random_batch(weights, 6, top_k=4)
    x = x * torch.tensor([3e3, 1e6, 1, 1e-4, 1e-9, 0]).to(x.dtype)[:, None]
    peaks = path.check(weights, (x, router, ids)).abs().amax(1)
    assert peaks[0] > 1e6 and 0 < peaks[4] < 1e-15


def one_channel_far_above_the_rest(path, weights):
    x, router, ids = random_batch(weights, 2, top_k=4)
    x[:, 5] = 3e4
    # The model ignores that channel, so the others must keep their precision beside it.
    for group in weights.tail:
        group.gate.suh[..., 5] = group.up.suh[..., 5] = 0
    for group in weights.hot:
        for matrix in (group.gate, group.up):
            matrix.codes[..., 2] &= 0x0F
    path.check(weights, (x, router, ids))


def rows_that_rotate_into_a_constant(path, weights):
    """mul1's sums carry an offset times the sum of the inputs, which is then at its largest."""
    x, router, ids = random_batch(weights, 3, top_k=4)
    x[:, ::128] = 500 * weights.tail[0].gate.suh[0, 0, ::128].sign()
    path.check(weights, (x, router, ids))


def channel_scales_at_the_ends_of_fp16(path, weights):
    for matrix, factor in ((weights.tail[0].gate, 2.0**-13), (weights.tail[0].down, 2.0**15)):
        matrix.suh[:, 0] *= factor
        matrix.svh[:, 0] /= factor
    path.check(weights, random_batch(weights, 2))


RANGE_CASES = [
    rows_far_above_and_below_fp16s_range,
    one_channel_far_above_the_rest,
    rows_that_rotate_into_a_constant,
    channel_scales_at_the_ends_of_fp16,
]
