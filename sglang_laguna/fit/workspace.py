"""A bound on the workspace, for a host that cannot build the kernels and ask them.

`tests/ops/test_workspace_bound.py` holds it against the sizes that they give.
"""

from __future__ import annotations

from sglang_laguna.ops.schedule import REUSED_BYTES, Problem, largest_batches, most_pass_rows

_HALF = 2
# For the plan, the rows' sums and factors, and alignment.
_SHARE_MORE, _BYTES_MORE = 0.04, 2 << 20


def workspace_bound(
    rows: int, top_k: int, hidden: int, width: int, slices: int, shared_vectors: bool, pairs: bool
) -> int:
    """For a full prefill chunk. `width` and `slices` are those of one rank's widest expert."""
    rows = min(rows, most_pass_rows(top_k))
    routes = rows * top_k
    # Without shared vectors, gate and up each take a rotated copy of a route's row for each slice.
    staged = 0 if shared_vectors else 2 * slices * hidden
    gate_up = rows * hidden * _HALF + min(routes * (2 * width + staged) * _HALF, REUSED_BYTES)
    down = min(routes * slices * hidden * _HALF, REUSED_BYTES)
    activated = routes * width * _HALF
    # Streaming takes few rows, but all at once, and keeps gate's and up's results in fp32.
    batches = largest_batches(Problem(rows, top_k, top_k, shared_vectors, True))
    few = max((count for count, schedule in batches if schedule.method == "stream"), default=0)
    planes = 3 if pairs else 1  # of its inputs
    inputs = max(hidden, top_k * staged) + top_k * width
    streamed = few * (planes * inputs + 4 * top_k * width) * _HALF
    return int(max(activated + max(gate_up, down), streamed) * (1 + _SHARE_MORE)) + _BYTES_MORE
