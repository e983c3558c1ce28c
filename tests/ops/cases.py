"""Inputs for a layer, and the tolerance that every path must meet."""

import torch

from sglang_laguna.formats.synthetic import random_layer

OVERALL_TOLERANCE = 5e-3
ROW_TOLERANCE = 1e-2


def small_layer(**sizes):
    defaults = dict(num_experts=4, hot_count=2, hidden=128, width=256, bits=3)
    return random_layer(**defaults | sizes)


def random_batch(weights, rows, top_k=2, seed=0, dtype=torch.bfloat16):
    rng = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, weights.hidden, generator=rng).to(dtype)
    ids = torch.rand(rows, weights.num_experts, generator=rng).topk(top_k).indices.int()
    return x, torch.randn(rows, top_k, generator=rng).softmax(-1), ids


def assert_close(out, expected):
    """Relative L2 error, overall and by row. A row that should be zero must be exactly zero."""
    assert out.shape == expected.shape
    error = out.to(expected.device).double() - expected
    assert error.norm() <= OVERALL_TOLERANCE * expected.norm()
    assert (error.norm(dim=-1) <= ROW_TOLERANCE * expected.norm(dim=-1)).all()
