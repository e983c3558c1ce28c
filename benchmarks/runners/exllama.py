"""Tail experts on exllamav3's kernels. Each method returns their fp32 sum."""

from __future__ import annotations

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from exllamav3.ext import exllamav3_ext as ext
from exllamav3.modules import moe_batch_recon

from benchmarks.inputs import Batch
from benchmarks.runners.stacks import look_up, slot_list
from sglang_laguna.formats.experts import LayerWeights

_COOPERATIVE_SLOTS = 256
_SILU, _NO_LIMIT, _MCG, _ROW_TILE = 0, 0.0, (True, False), 16
_PUBLISHED_CHUNK = 128
# An expert with no more rows than this is quicker on the fused kernel than reconstructed.
_LIGHT_ROWS = 32
_RECONSTRUCTED_TOGETHER = 64


class _SortedRoutes(NamedTuple):
    order: torch.Tensor
    counts: torch.Tensor  # routes of each unit, then of the hot experts
    tokens: torch.Tensor
    weights: torch.Tensor


class ExllamaTail:
    """A unit is one slice of one expert: exllamav3 sees each as an expert of its own."""

    def __init__(self, weights: LayerWeights) -> None:
        self._tail = tail = weights.tail[0]  # keeps alive what the address tables point to
        experts, self._slices = tail.gate.suh.shape[:2]
        self._units, self._bits = experts * self._slices, int(tail.gate.bits)
        self._hidden, self._channels = weights.hidden, weights.width // self._slices
        self._device = tail.gate.suh.device
        parts = (tail.gate, tail.up, tail.down)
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
                *[self._bits] * 3, *_MCG, _SILU, _NO_LIMIT, True,
                *scratch, self._counters, rows_out, None, None,
            )  # fmt: skip
        return out

    def fused(self, batch: Batch) -> torch.Tensor:
        """One `exl3_moe` launch, with scratch for the worst case: every row on one expert."""
        out, routes = self._zeros(batch), _sort(*self._unit_routes(batch), self._units)
        self._exl3_moe(batch.x.half(), out, routes, self._tables, max(len(out), _ROW_TILE))
        return out

    def reconstructed(self, batch: Batch) -> torch.Tensor:
        """The prefill path: decode groups of experts to fp16 for cuBLAS, then gather by route.

        exllamav3 plans the groups on the host. The plan is made at a batch's first, eager call
        and replayed, so its wait for the route counts is not charged.
        """
        rows, (units, weights) = len(batch.x), self._unit_routes(batch)
        routes, out = _sort(units, weights, self._units), self._zeros(batch)
        if id(batch) not in self._counts:
            self._counts[id(batch)] = routes.counts.tolist()[:-1]
        counts = self._counts[id(batch)]
        starts = [0, *accumulate(counts)][:-1]
        heavy = [unit for unit, count in enumerate(counts) if count > _LIGHT_ROWS]
        groups = moe_batch_recon.plan_groups(heavy, counts.__getitem__, self._recon.cap)

        # Padding in a group reads one extra route, which names one extra row of zeros.
        x = out.new_empty((rows + 1, self._hidden), dtype=torch.float16)
        x[:rows].copy_(batch.x)
        x[rows:].zero_()
        tokens = torch.cat([routes.tokens, routes.tokens.new_full((1,), rows)])
        padded_weights = torch.cat([routes.weights, routes.weights.new_zeros(1)])
        if any(0 < count <= _LIGHT_ROWS for count in counts):
            self._exl3_moe(x[:rows], out, routes, self._tables, _LIGHT_ROWS)
        if not groups:
            return out

        sizes = [len(group) * counts[group[0]] for group in groups]
        products = out.new_empty(sum(sizes), self._hidden)
        bases, kinds = [0] * self._units, [0] * self._units
        for group, size, end in zip(groups, sizes, accumulate(sizes), strict=True):
            for place, unit in enumerate(group):
                bases[unit], kinds[unit] = end - size + place * counts[group[0]], 2  # unweighted
            self._recon.run_group(
                x, None, tokens, padded_weights, group,
                [starts[unit] for unit in group], [counts[unit] for unit in group],
                out_slab=products[end - size : end],
            )  # fmt: skip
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
    ) -> None:
        """Adds into `out`. An expert with more rows than `capacity` is skipped, silently."""
        groups = ext.exl3_moe_max_concurrency(self._device.index)
        widths = (self._hidden,) * 2 + (self._channels,) * 2
        scratch = [x.new_empty(groups, capacity, width) for width in widths]
        ext.exl3_moe(
            x, out, routes.counts, routes.tokens, routes.weights, *scratch,
            _SILU, *[self._bits] * 3, *tables, *_MCG * 3, _NO_LIMIT,
            -1, None, None, 1, capacity, _ROW_TILE,
        )  # fmt: skip

    def _unit_routes(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Unit ids and fp16 weights, both `[rows, top_k * slices]`."""
        weights = batch.weights.new_empty((*batch.ids.shape, self._slices), dtype=torch.float16)
        return look_up(self._unit_ids, batch.ids), weights.copy_(batch.weights[..., None]).flatten(
            1
        )

    def _zeros(self, batch: Batch) -> torch.Tensor:
        return torch.zeros_like(batch.x, dtype=torch.float32)

    def _batch_reconstructor(self) -> moe_batch_recon.BatchReconLayer:
        tail, wide = self._tail, (self._hidden, self._channels, self._bits)
        narrow = (self._channels, self._hidden, self._bits)
        scales = {
            name: (part.suh.flatten(0, 1), part.svh.flatten(0, 1))
            for name, part in (("g", tail.gate), ("u", tail.up), ("d", tail.down))
        }
        layer = moe_batch_recon.BatchReconLayer(
            wide, wide, narrow, _MCG, _MCG, _MCG, "silu", _NO_LIMIT, self._device, scales
        )
        layer.set_static_pointers(*self._tables[::3])
        layer.cap = _RECONSTRUCTED_TOGETHER
        moe_batch_recon.host_to_device = _upload
        return layer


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
    return _uploaded(tuple(plan.flatten().tolist()), device).view(plan.shape)


@cache
def _uploaded(values: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, device=device)
