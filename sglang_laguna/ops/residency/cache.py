"""A rank's offloaded experts, and their cache on the card. No call waits for the card."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.checks import check_inputs
from sglang_laguna.ops.cuda import as_fields, current_stream
from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.lone_libraries import lone_library
from sglang_laguna.ops.moe import fused_moe
from sglang_laguna.ops.options import PLAIN, MoeOptions, Padding
from sglang_laguna.ops.residency.memory import LIBRARY, host_bytes
from sglang_laguna.ops.residency.movable import MovableLayer
from sglang_laguna.ops.residency.plan import STAGING_BUFFERS, Residency
from sglang_laguna.ops.residency.reference import reference_fetch
from sglang_laguna.ops.residency.state import USE_SCORE, CacheState, Totals
from sglang_laguna.ops.workspace import Workspace

# From so many routes an expert on, a batch needs nearly all, and they are fetched a layer ahead.
_STREAMED_ROWS = 16

# Takes the ids or `None` for all, any count of live routes, and whether the cache may learn.
_Fetch: TypeAlias = Callable[[torch.Tensor | None, torch.Tensor | None, bool], None]


@dataclass(frozen=True)
class _Layer:
    experts: MovableLayer
    memory: tuple[torch.Tensor, ...]  # which the addresses point into
    homes: list[int]
    places: list[int]


class ExpertCache:
    """Its layers run on one stream. `settle` must end a pass that does not reach the last."""

    def __init__(self, residency: Residency, device: torch.device, decay_shift: int) -> None:
        self.residency, self._device, self._decay_shift = residency, device, decay_shift
        self.states: dict[int, CacheState] = {}
        order = sorted(residency.layers)
        self._next = dict(zip(order, [*order[1:], None], strict=True))
        self._layers: dict[int, _Layer] = {}
        self._fetches: dict[int, _Fetch] = {}
        self._totals = torch.zeros(len(Totals._fields), dtype=torch.int64, device=device)
        self._host_totals = host_bytes(self._totals.nbytes, device).view(torch.int64).zero_()
        self._side = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._ahead: int | None = None  # the layer that the side stream is fetching
        self._learns = True

    @property
    def totals(self) -> Totals:
        """As of the last pass that the card has finished. Any thread may ask."""
        return Totals(*self._host_totals.tolist())

    def add(self, index: int, experts: MovableLayer) -> Callable[..., torch.Tensor]:
        """Place a layer's experts. Returns its `fused_moe`, which works once all are added."""
        plan = self.residency.layers[index]
        if list(plan.sizes) != experts.sizes:
            raise LagunaError(f"The experts of layer {index} have other sizes than were planned.")
        present = frozenset(expert for expert, size in enumerate(plan.sizes) if size) - plan.absent
        host = host_bytes(plan.nbytes(plan.on_host), self._device)
        card = torch.empty(plan.nbytes(present), dtype=torch.uint8, device=self._device)
        homes = _fill(host, experts, sorted(plan.on_host))
        places = _fill(card, experts, sorted(present))
        experts.drop_contents()
        experts.point([place or home for place, home in zip(places, homes, strict=True)])
        self._layers[index] = _Layer(experts, (host, card), homes, places)
        if len(self._layers) == len(self.residency.layers):
            self._start()
        return partial(self._fused_moe, index)

    def settle(self) -> None:
        """Put the current stream behind any fetching ahead."""
        if self._side and self._ahead is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._side)
        self._ahead = None

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """For routes that say nothing about those to come."""
        self._learns = False
        try:
            yield
        finally:
            self._learns = True

    def _start(self) -> None:
        """The staging buffers come last, in the room that packing a layer needed."""
        device, size = self._device, self.residency.buffer_bytes
        self._staging = torch.empty(STAGING_BUFFERS, size, dtype=torch.uint8, device=device)
        ints = partial(torch.tensor, dtype=torch.int32, device=device)
        longs = partial(torch.tensor, dtype=torch.int64, device=device)
        full_score = USE_SCORE << self._decay_shift  # of an expert that every step uses
        for turn, (index, following) in enumerate(self._next.items()):
            layer, shares = self._layers[index], self.residency.layers[index].shares
            experts = layer.experts
            state = self.states[index] = CacheState(
                sizes=ints(experts.sizes),
                homes=longs(layer.homes),
                places=longs(layer.places),
                scores=ints([int(min(it, 1) * full_score) for it in shares]),
                addresses=experts.addresses,
                entries=experts.entries,
                offsets=experts.offsets,
                transfers=longs([[0, 0, 0]] * len(shares)),
                transfer_count=ints([0]),
                totals=self._totals,
                host_totals=self._host_totals.data_ptr() if following is None else 0,
                staging=self._staging[turn % STAGING_BUFFERS].data_ptr(),
                decay_shift=self._decay_shift,
            )
            self._fetches[index] = _fetcher(state, experts.layer)

    def _fused_moe(
        self,
        index: int,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        layer: HybridLayer,
        workspace: Workspace | None = None,
        options: MoeOptions = PLAIN,
        padding: Padding | None = None,
    ) -> torch.Tensor:
        check_inputs(x, topk_weights, topk_ids, layer.hidden, layer.device)
        routes = padding.expected_rows if padding else topk_ids.numel()
        streams = routes >= _STREAMED_ROWS * layer.num_experts * options.ep_size
        with torch.cuda.device_of(x):
            # A graph may end at any layer, and none may end with a second stream running.
            streams = streams and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
            has_arrived = self._ahead == index
            self.settle()
            if topk_ids.numel() and not has_arrived:
                ids = None if streams else topk_ids.contiguous()
                self._fetches[index](ids, padding.live_rows if padding else None, self._learns)
            if streams and (following := self._next[index]) is not None:
                self._fetch_ahead(following)
        current = self._layers[index].experts.current()
        return fused_moe(x, topk_weights, topk_ids, current, workspace, options, padding)

    def _fetch_ahead(self, index: int) -> None:
        self._ahead = index
        if self._side is None:
            return self._fetches[index](None, None, self._learns)
        # The layer before the current one read the same staging buffer.
        self._side.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._side):
            return self._fetches[index](None, None, self._learns)


def _fill(memory: torch.Tensor, experts: MovableLayer, chosen: Sequence[int]) -> list[int]:
    """Write the `chosen` experts one after another. Returns every expert's address there, or 0."""
    addresses, start = [0] * len(experts.sizes), 0
    for expert in chosen:
        target = memory[start : (start := start + experts.sizes[expert])]
        experts.write(expert, target)
        addresses[expert] = target.data_ptr()
    return addresses


def _fetcher(state: CacheState, layer: HybridLayer) -> _Fetch:
    if not layer.is_packed:
        return partial(reference_fetch, state)
    fetch, fields = lone_library(layer.device, LIBRARY).fetch, as_fields(vars(state))
    return lambda *wanted: fetch(fields, *wanted, current_stream(layer.device))
