"""`fit` cannot ask the kernels for the workspace's size, so its bound is held against them here."""

import pytest

from sglang_laguna.fit.workspace import workspace_bound
from sglang_laguna.ops.workspace import Workspace
from tests.ops.cases import layer_with


@pytest.mark.parametrize(
    ("hidden", "width", "top_k", "slices", "shared"),
    [
        (3072, 1024, 10, 1, True),
        (3072, 1024, 10, 1, False),
        (3072, 1024, 10, 2, False),
        (3072, 512, 10, 1, False),
        (7168, 256, 8, 1, True),
        (4096, 2048, 8, 1, True),
        (2048, 512, 8, 4, False),
        (1024, 3584, 2, 1, False),
    ],
)
@pytest.mark.parametrize("pairs", [False, True])
def test_the_bound_is_above_the_workspace_and_near_it(
    scheduled_path, hidden, width, top_k, slices, shared, pairs
):
    name = "K3-pair" if pairs else "K4-mul1"
    weights = layer_with(([0, 1], name, width, slices), hidden=hidden, shared=shared)
    layer = scheduled_path.prepare(weights)
    for rows in (2048, 4096, 8192):  # SGLang's default prefill chunks
        real = Workspace([layer], rows, top_k).nbytes
        bound = workspace_bound(rows, top_k, hidden, width, slices, shared, pairs)
        assert real <= bound <= 1.1 * real
