"""A low-latency dispatcher's rows, `[experts, capacity, hidden]`, to and from a padded batch.

Only each expert's first `masked_m` rows are in use, and only the device knows those counts.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.checks import DTYPES
from sglang_laguna.ops.cuda import loaded_kernels
from sglang_laguna.ops.options import Padding
from sglang_laguna.ops.packing import BLOCK


@dataclass(frozen=True)
class LiveRows:
    """The rows in use, first in a batch of one route a row."""

    x: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    padding: Padding
    masked_m: torch.Tensor
    capacity: int


def dequantize_rows(
    values: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """FP8 has a scale for each 128 channels: a float32, or one of an int32's four exponents."""
    _check_wire(values, scales, dtype)
    if scales is None:
        return values
    blocks = values.float().unflatten(-1, (-1, BLOCK))
    if scales.dtype == torch.int32:
        exponents = scales[..., None] >> torch.arange(0, 32, 8, device=scales.device).int() & 0xFF
        scales = (exponents << 23).view(torch.float32).flatten(-2)[..., : blocks.shape[-2]]
    return (blocks * scales[..., None]).flatten(-2).to(dtype)


def most_live_rows(experts: int, capacity: int, top_k: int) -> int:
    """All ranks send `capacity` tokens at most, and a route takes one row, replica or not."""
    return capacity * min(top_k, experts)


def gather_live_rows(
    values: torch.Tensor,
    scales: torch.Tensor | None,
    masked_m: torch.Tensor,
    most_rows: int,
    expected_rows: int,
    dtype: torch.dtype,
) -> LiveRows:
    """`most_rows` bounds the sum of `masked_m`. `expected_rows` only guides the schedule."""
    _check_wire(values, scales, dtype)
    if values.dim() != 3 or masked_m.shape != values.shape[:1] or masked_m.device != values.device:
        raise LagunaError("masked_m must have one count an expert, on the device of their rows.")
    _, capacity, hidden = values.shape
    masked_m = masked_m.int().contiguous()
    x = values.new_empty((most_rows, hidden), dtype=dtype)
    weights = values.new_empty((most_rows, 1), dtype=torch.float32)
    ids, count = masked_m.new_empty(most_rows, 1), masked_m.new_empty(1)
    padding = Padding(count, max(1, min(expected_rows, most_rows)))
    if kernels := loaded_kernels(values.device):
        wire = values.contiguous() if scales is None else values.contiguous().view(torch.uint8)
        with torch.cuda.device_of(x):
            kernels.gather_masked(wire, scales, masked_m, x, weights, ids, padding)
    else:
        in_use = _places_in_use(masked_m, capacity)
        places = in_use[:most_rows].unbind(1)
        used = len(places[0])
        x[:used] = dequantize_rows(
            values[places], None if scales is None else scales[places], dtype
        )
        weights[:used], ids[:used, 0], count[0] = 1, places[0], len(in_use)
    return LiveRows(x, weights, ids, padding, masked_m, capacity)


def scatter_live_rows(total: torch.Tensor, live: LiveRows, dtype: torch.dtype) -> torch.Tensor:
    """`total` in the dispatcher's shape. Rows past `masked_m` are left unwritten."""
    out = total.new_empty((len(live.masked_m), live.capacity, total.shape[1]), dtype=dtype)
    if kernels := loaded_kernels(total.device):
        with torch.cuda.device_of(out):
            kernels.scatter_masked(total, live.masked_m, out, live.padding)
    else:
        in_use = _places_in_use(live.masked_m, live.capacity)
        out[in_use[: len(total)].unbind(1)] = total[: len(in_use)].to(dtype)
        out[in_use[len(total) :].unbind(1)] = torch.nan
    return out


def _places_in_use(masked_m: torch.Tensor, capacity: int) -> torch.Tensor:
    return (torch.arange(capacity, device=masked_m.device) < masked_m[:, None]).nonzero()


def _check_wire(values: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype) -> None:
    blocks = values.shape[-1] // BLOCK
    if scales is None:
        fits = values.dtype == dtype and (dtype in DTYPES or not values.is_cuda)
    else:
        width = {torch.float32: blocks, torch.int32: -(-blocks // 4)}.get(scales.dtype)
        fits = values.dtype == torch.float8_e4m3fn and scales.shape == (*values.shape[:-1], width)
    if not fits:
        found = "no scales" if scales is None else f"{scales.dtype} scales {list(scales.shape)}"
        raise LagunaError(
            f"The dispatcher sent {values.dtype} {list(values.shape)} with {found}. It must send "
            f"{dtype}, or float8_e4m3fn with a scale for each {BLOCK} channels."
        )
