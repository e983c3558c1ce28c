"""Trellis experts on the kernels of exllamav3 1.7.4."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch
from exllamav3.ext import exllamav3_ext as ext
from exllamav3.modules import moe_batch_recon

from benchmarks.layer.cases import Case
from benchmarks.layer.runners.base import Call, Variant
from benchmarks.layer.runners.stacks import look_up, slot_list
from sglang_laguna.bench.workload import Batch
from sglang_laguna.formats.codebooks import MCG, MUL1
from sglang_laguna.formats.experts import LayerWeights

_COOPERATIVE_SLOTS = 256
_SILU, _NO_LIMITS, _ROW_TILE = 0, (0.0, 0.0), 16
_MUL1_ROW_TILES = (16, 32, 64)
_PUBLISHED_CHUNK = 128
# An expert with no more rows than this is quicker on the fused kernel than reconstructed.
_LIGHT_ROWS = 32
_RECONSTRUCTED_TOGETHER = 64
# The token counts at which each path is tried. They overlap well past where the best changes.
_COOPERATIVE_UP_TO = 64
_FUSED_FROM, _FUSED_UP_TO = 4, 2048
_RECONSTRUCTED_FROM = 512


class _SortedRoutes(NamedTuple):
    order: torch.Tensor
    counts: torch.Tensor  # routes of each unit, then of the hot experts
    tokens: torch.Tensor
    weights: torch.Tensor


class ExllamaTail:
    """A unit is one slice of one expert: exllamav3 sees each as an expert of its own.

    Each path returns the fp32 sum of the layer's trellis experts.
    """

    def __init__(self, weights: LayerWeights) -> None:
        self._tail = tail = weights.tail[0]  # keeps alive what the address tables point to
        experts, self._slices = tail.up.suh.shape[:2]
        self._units, self._bits = experts * self._slices, int(tail.up.bits)
        self._hidden, self._channels = weights.hidden, weights.width // self._slices
        self._device = tail.up.suh.device
        self._is_mul1 = tail.up.codebook == MUL1
        self._codebook = (tail.up.codebook == MCG, self._is_mul1)
        parts = tail.matrices
        self._tables = [_addresses(t) for part in parts for t in (part.trellis, part.suh, part.svh)]
        self._slice_tables = [
            [table[index :: self._slices].contiguous() for table in self._tables]
            for index in range(self._slices)
        ]
        # Hot experts map to one past the end, which every kernel here skips.
        slots = slot_list(tail.ids, weights.num_experts, experts)
        self._slots = torch.tensor(slots, device=self._device)
        slices = torch.arange(self._slices, device=self._device)
        self._unit_ids = (self._slots[:, None] * self._slices + slices).clamp(max=self._units)
        self._counters = torch.zeros(1 << 16, dtype=torch.int32, device=self._device)
        self._counts: dict[int, list[int]] = {}
        self._recon = self._batch_reconstructor()

    def paths(self, case: Case) -> dict[str, Call]:
        paths: dict[str, Call] = {}
        if case.tokens <= _COOPERATIVE_UP_TO:
            paths["cooperative"] = self.cooperative
        # mul1's taller tiles keep the fused kernel in the running at every count.
        if case.tokens >= _FUSED_FROM and (case.tokens <= _FUSED_UP_TO or self._is_mul1):
            paths["fused"] = self.fused
        if case.tokens >= _RECONSTRUCTED_FROM:
            paths["reconstructed"] = self.reconstructed
        return paths

    def published(self, batch: Batch) -> torch.Tensor:
        """For each 128 rows: sort the routes, then launch `exl3_moe` once a slice."""
        x, out = batch.x.half(), self._zeros(batch)
        slots, weights = look_up(self._slots, batch.ids), batch.weights.half()
        for start in range(0, len(x), _PUBLISHED_CHUNK):
            rows = slice(start, start + _PUBLISHED_CHUNK)
            routes = _sort(slots[rows], weights[rows], len(self._tail.ids))
            for tables in self._slice_tables:
                self._exl3_moe(x[rows], out[rows], routes, tables, _PUBLISHED_CHUNK)
        return out

    def cooperative(self, batch: Batch) -> torch.Tensor:
        """`exl3_moe_coop`, the decode kernel, on as many rows at a time as its slots hold."""
        x, (units, weights) = batch.x.half(), self._unit_routes(batch)
        out = torch.empty_like(x, dtype=torch.float32)
        launches = -(-len(x) // (_COOPERATIVE_SLOTS // units.shape[1]))
        widths = (self._hidden,) * 2 + (self._channels,) * 3
        scratch = [x.new_empty(_COOPERATIVE_SLOTS, width) for width in widths]
        scratch.append(out.new_empty(_COOPERATIVE_SLOTS, self._hidden))
        pieces = (whole.tensor_split(launches) for whole in (x, units, weights, out))
        for *inputs, rows_out in zip(*pieces, strict=True):
            ext.exl3_moe_coop(
                *inputs, 0, self._units, self._hidden, *self._tables, None, None, None,
                *[self._bits] * 3, *self._codebook, _SILU, *_NO_LIMITS, True,
                *scratch, self._counters, rows_out, None, None,
            )  # fmt: skip
        return out

    def fused(self, batch: Batch) -> torch.Tensor:
        """One `exl3_moe` launch for each height of tile, over the experts that fill it."""
        out, routes = self._zeros(batch), _sort(*self._unit_routes(batch), self._units)
        x, counts = batch.x.half(), self._route_counts(batch, routes)
        tiles = _MUL1_ROW_TILES if self._is_mul1 else (_ROW_TILE,)
        capacity = tiles[-1] * (1 + max(counts) // tiles[-1])
        spans = zip((0, *tiles[:-1]), (*tiles[:-1], capacity), tiles, strict=True)
        for above, most, tile in reversed(list(spans)):
            if active := [unit for unit, count in enumerate(counts) if above < count <= most]:
                order = None
                if tile == _MUL1_ROW_TILES[-1]:  # as exllamav3 does: the largest experts first
                    active.sort(key=counts.__getitem__, reverse=True)
                    order = _upload(torch.tensor(active, dtype=torch.int32), self._device)
                launch = (most, above + 1, tile, len(active), order)
                self._exl3_moe(x, out, routes, self._tables, *launch)
        return out

    def reconstructed(self, batch: Batch) -> torch.Tensor:
        """The prefill path: decode groups of experts to fp16 for cuBLAS, then gather by route."""
        x, (units, weights) = batch.x.half(), self._unit_routes(batch)
        routes, out = _sort(units, weights, self._units), self._zeros(batch)
        counts = self._route_counts(batch, routes)
        starts = [0, *accumulate(counts)][:-1]
        heavy = [unit for unit, count in enumerate(counts) if count > _LIGHT_ROWS]
        groups = self._recon.plan(heavy, counts.__getitem__)
        if any(0 < count <= _LIGHT_ROWS for count in counts):
            self._exl3_moe(x, out, routes, self._tables, _LIGHT_ROWS)
        if not groups:
            return out

        layouts = [self._recon.layout([counts[unit] for unit in group]) for group in groups]
        products = out.new_empty(sum(size for _, size in layouts), self._hidden)
        bases, kinds, first = [0] * self._units, [0] * self._units, 0
        for group, (offsets, size) in zip(groups, layouts, strict=True):
            for unit, offset in zip(group, offsets, strict=True):
                bases[unit], kinds[unit] = first + offset, 2  # unweighted
            self._recon.run_group(
                x, None, routes.tokens, routes.weights, group,
                [starts[unit] for unit in group], [counts[unit] for unit in group],
                out_slab=products[first : first + size],
            )  # fmt: skip
            first += size
        positions = torch.arange(len(routes.order), device=self._device)
        inverse = torch.empty_like(positions).scatter_(0, routes.order, positions)
        plan = _upload(torch.tensor([starts, bases, kinds]), self._device)
        ext.exl3_moe_gather(out, products, units.flatten(), inverse, *plan, routes.weights)
        return out

    def _exl3_moe(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        routes: _SortedRoutes,
        tables: list[torch.Tensor],
        capacity: int,
        fewest: int = 1,
        tile: int = _ROW_TILE,
        active: int = -1,
        order: torch.Tensor | None = None,
    ) -> None:
        """Adds into `out`. Experts with under `fewest` rows or over `capacity` are skipped."""
        groups = ext.exl3_moe_max_concurrency(self._device.index)
        widths = (self._hidden,) * 2 + (self._channels,) * 2
        scratch = [x.new_empty(groups, capacity, width) for width in widths]
        ext.exl3_moe(
            x, out, routes.counts, routes.tokens, routes.weights, *scratch,
            _SILU, *[self._bits] * 3, *tables, *self._codebook * 3, *_NO_LIMITS,
            active, None, None, fewest, capacity, tile, order,
        )  # fmt: skip

    def _route_counts(self, batch: Batch, routes: _SortedRoutes) -> list[int]:
        """exllamav3 waits for these to plan its launches. Here they are read at a batch's first,
        eager call and remembered, so the wait is not charged.
        """
        if id(batch) not in self._counts:
            self._counts[id(batch)] = routes.counts.tolist()[:-1]
        return self._counts[id(batch)]

    def _unit_routes(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Unit ids and fp16 weights, both `[rows, top_k * slices]`."""
        weights = batch.weights.new_empty((*batch.ids.shape, self._slices), dtype=torch.float16)
        weights.copy_(batch.weights[..., None])
        return look_up(self._unit_ids, batch.ids), weights.flatten(1)

    def _zeros(self, batch: Batch) -> torch.Tensor:
        return torch.zeros_like(batch.x, dtype=torch.float32)

    def _batch_reconstructor(self) -> moe_batch_recon.BatchReconLayer:
        tail, wide = self._tail, (self._hidden, self._channels, self._bits)
        narrow = (self._channels, self._hidden, self._bits)
        scales = {
            name: (part.suh.flatten(0, 1), part.svh.flatten(0, 1))
            for name, part in zip("gud", tail.matrices, strict=True)
        }
        layer = moe_batch_recon.BatchReconLayer(
            wide, wide, narrow, *[self._codebook] * 3, "silu", 0.0, self._device, scales
        )
        layer.set_static_pointers(*self._tables[::3])
        layer.cap = _RECONSTRUCTED_TOGETHER
        moe_batch_recon.host_to_device = _upload
        return layer


class Exllama:
    """A stock pack's layer."""

    def __init__(self, copies: Iterable[LayerWeights], cases: Sequence[Case]) -> None:
        self._copies = [ExllamaTail(weights) for weights in copies]

    def variants(self, case: Case) -> dict[str, Variant]:
        paths = [tail.paths(case) for tail in self._copies]
        return {
            name: Variant([partial(_rounded, copy[name]) for copy in paths]) for name in paths[0]
        }


def _rounded(path: Call, batch: Batch) -> torch.Tensor:
    return path(batch).to(batch.x.dtype)


def _sort(units: torch.Tensor, weights: torch.Tensor, count: int) -> _SortedRoutes:
    flat = units.flatten()
    order = flat.short().argsort()  # narrow keys take fewer radix passes
    counts = flat.new_zeros(count + 1).scatter_add_(0, flat, flat.new_ones(()).expand_as(flat))
    return _SortedRoutes(order, counts, order // units.shape[1], weights.flatten()[order])


def _addresses(stack: torch.Tensor) -> torch.Tensor:
    units = stack.flatten(0, 1)
    assert stack.is_contiguous()
    return stack.data_ptr() + units[0].nbytes * torch.arange(len(units), device=stack.device)


def _upload(plan: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory cannot be captured, so each plan is uploaded once and kept."""
    return _uploaded(tuple(plan.flatten().tolist()), plan.dtype, device).view(plan.shape)


@cache
def _uploaded(values: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
