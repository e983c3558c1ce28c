"""Layers and inputs for the kernels' tests."""

import torch

from sglang_laguna.formats.encodings import ENCODINGS, Trellis
from sglang_laguna.formats.experts import layer_of
from sglang_laguna.formats.synthetic import random_group, random_layer, with_shared_vectors
from sglang_laguna.testing.tolerance import OVERALL_LIMIT, ROW_LIMIT

TRELLISES = [encoding for encoding in ENCODINGS.values() if isinstance(encoding, Trellis)]
# Nearly all tests keep to these, since each encoding is more to compile.
USUAL = frozenset(
    ENCODINGS[name] for name in ("nvfp4", "mxfp4", "K3-mcg", "K2.5-mul1", "K4-mul1", "K3-pair")
)


def small_layer(**sizes):
    defaults = dict(num_experts=4, hot_count=2, hidden=128, width=256, bits=3)
    return random_layer(**defaults | sizes)


def layer_with(*groups, hidden=128, shared=False, seed=0, device="cpu"):
    """A group is its ids, its encodings' names (one or three), its width, and perhaps slices."""
    rng = torch.Generator(device).manual_seed(seed)

    def draw(ids, names, width, slices=1):
        encodings = [ENCODINGS[name] for name in names.split()]
        return random_group(ids, encodings * (3 // len(encodings)), hidden, width, rng, slices)

    drawn = [draw(*group) for group in groups]
    layer = layer_of(1 + max(max(group.ids) for group in drawn), hidden, drawn)
    return with_shared_vectors(layer) if shared else layer


def random_batch(weights, rows, top_k=2, seed=0, dtype=torch.bfloat16):
    rng = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, weights.hidden, generator=rng).to(dtype)
    ids = torch.rand(rows, weights.num_experts, generator=rng).topk(top_k).indices.int()
    return x, torch.randn(rows, top_k, generator=rng).softmax(-1), ids


def assert_close(out, expected):
    """Relative L2 error, overall and by row. A row that should be zero must be exactly zero."""
    assert out.shape == expected.shape
    error = out.to(expected.device).double() - expected
    assert error.norm() <= OVERALL_LIMIT * expected.norm()
    assert (error.norm(dim=-1) <= ROW_LIMIT * expected.norm(dim=-1)).all()
