"""Embeddings and n-gram tables whose lookups decode their own rows."""

from __future__ import annotations

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.runtime_context import get_parallel

from sglang_laguna.backend import compat
from sglang_laguna.backend.compat import Original
from sglang_laguna.ops.rows import RowDecoder

# A traced graph can pass only tensors and numbers.
_by_handle: WeakValueDictionary[int, PackedRows] = WeakValueDictionary()
_handles = count()


class PackedRows:
    """One rank's share. It hangs on the module's `weight`, which is all that a draft borrows."""

    def __init__(
        self, decoder: RowDecoder, codes: torch.Tensor, first_id: int, dtype: torch.dtype
    ) -> None:
        self.decoder, self.codes, self.first_id, self.dtype = decoder, codes, first_id, dtype
        self.width, self.handle = decoder.code.width, next(_handles)
        _by_handle[self.handle] = self

    def look_up(self, ids: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        out = ids.new_empty(*ids.shape, self.width, dtype=self.dtype) if out is None else out
        return self.decoder.look_up(out, self.codes, ids, self.first_id)


@torch.library.custom_op("laguna_hybrid::look_up", mutates_args=())
def _traceable(ids: torch.Tensor, handle: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    return _by_handle[handle].look_up(ids)


@_traceable.register_fake
def _(ids: torch.Tensor, handle: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    return ids.new_empty(*ids.shape, width, dtype=dtype)


def _reducible_memory() -> Any:
    return use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric())


def look_up(original: Original, layer: Any, ids: torch.Tensor) -> Any:
    """Gives zeros for another rank's rows, as `original` does. SGLang then adds the ranks up."""
    if (packed := getattr(layer.weight, "packed_rows", None)) is None:
        return original(layer, ids)
    with _reducible_memory():
        if torch.compiler.is_compiling():
            return _traceable(ids, packed.handle, packed.width, packed.dtype)
        return packed.look_up(ids)


def gather_from_host(
    original: Original, layer: Any, ids: torch.Tensor, out: torch.Tensor | None = None
) -> Any:
    """For an n-gram table in pinned memory, or in a mapped file."""
    if (packed := getattr(layer.weight, "packed_rows", None)) is None:
        return original(layer, ids, out)
    out = layer.allocate_output((*ids.shape, packed.width), ids.device) if out is None else out
    rows = range(packed.first_id, packed.first_id + len(packed.codes))
    if ids.numel() and (staged := compat.fetch_rows_ahead(layer, ids.reshape(-1).long(), rows)):
        codes, places = staged
        return packed.decoder.decode_gathered(out, codes.view(torch.int16), ids, places)
    return packed.look_up(ids, out)


def decode_stored_rows(
    decoder: RowDecoder, dtype: torch.dtype, original: Original, ids: torch.Tensor
) -> torch.Tensor:
    """For an n-gram table in a store of SGLang's, which gives zeros for another rank's rows."""
    codes = original(ids).view(torch.int16).flatten(0, -2)
    places = torch.where(codes.any(1), torch.arange(len(codes), device=ids.device), -1)
    with _reducible_memory():
        out = ids.new_empty(*ids.shape, decoder.code.width, dtype=dtype)
    return decoder.decode_gathered(out, codes, ids, places)
