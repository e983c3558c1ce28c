"""The card: CUDA graphs, their timing, and the rates behind the floors."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from sglang_laguna.errors import LagunaError

Work = Callable[[], torch.Tensor]

_BUDGET_US = 25_000  # of replays for one figure
_LONG_REPLAY_US = 100_000  # timed once; noise is negligible at this length
_FEWEST_REPLAYS, _MOST_REPLAYS = 3, 25


class Gpu:
    """Holds one graph at a time: `capture` it, look at its outputs, then `time` it."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise LagunaError("There is no CUDA GPU to measure.")
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.l2_bytes: int = properties.L2_cache_size
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls, self._capturing = 0, False
        # The default stream cannot be captured, and libraries keep their scratch by stream.
        torch.cuda.set_stream(torch.cuda.Stream())

    def capture(self, calls: Sequence[Work]) -> list[torch.Tensor]:
        """Put `calls` one after another in a graph, and return what its first replay gives."""
        for call in calls:
            call()
        # Not `torch.cuda.graph`, which empties the allocator each time and takes longer than the
        # measurement. The last graph is never replayed again, so its memory can be reused.
        graph = torch.cuda.CUDAGraph()
        self._capturing = True
        graph.capture_begin(pool=self._graph.pool() if self._graph else None)
        outputs = [call() for call in calls]
        graph.capture_end()
        self._capturing = False
        self._graph, self._calls = graph, len(calls)
        # Reused memory may still hold the right answer from the variant before.
        for out in outputs:
            out.fill_(torch.nan)
        graph.replay()
        return outputs

    def time(self) -> float:
        """Microseconds a call: the median over replays, divided by the calls in the graph."""
        (first,) = self._replay(1)
        if first >= _LONG_REPLAY_US:
            return first / self._calls
        count = min(max(round(_BUDGET_US / first), _FEWEST_REPLAYS), _MOST_REPLAYS)
        return statistics.median(self._replay(count)) / self._calls

    def release(self) -> None:
        self._graph = None
        torch.cuda.empty_cache()

    def raise_if_broken(self) -> None:
        """A fault in a kernel or in a capture spoils the process, unlike other errors."""
        if self._capturing:
            raise RuntimeError("a graph capture was interrupted")
        torch.cuda.synchronize()

    @cached_property
    def bytes_per_second(self) -> float:
        data = torch.rand(2, 1 << 28, device=self.device)
        times = []
        for read in (data.sum, lambda: torch.dot(data[0], data[1])):
            self.capture([read] * 4)
            times.append(self.time())
        return data.nbytes / min(times) * 1e6

    @cached_property
    def flops_per_second(self) -> float:
        size = 8192
        a, b = torch.randn(2, size, size, device=self.device, dtype=torch.bfloat16)
        self.capture([lambda: a @ b.mT] * 4)
        return 2 * size**3 / self.time() * 1e6

    def _replay(self, count: int) -> list[float]:
        assert self._graph is not None
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        marks[0].record()
        for mark in marks[1:]:
            self._graph.replay()
            mark.record()
        marks[-1].synchronize()
        return [1e3 * marks[i].elapsed_time(marks[i + 1]) for i in range(count)]
