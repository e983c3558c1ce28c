"""Looking rows up in a table that stays packed."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from sglang_laguna.formats.rows import RowCode, TokenRows
from sglang_laguna.ops.cuda import as_fields, current_stream
from sglang_laguna.ops.lone_libraries import lone_library

FOLDER = "tables"


class RowDecoder:
    """For lookups on `device`. The codes lie there too, or in host memory that it can read."""

    def __init__(self, code: RowCode, device: torch.device) -> None:
        self.code = code.to(device)
        # Built now, since a graph's capture must not wait for it.
        self._kernels = lone_library(device, FOLDER) if device.type == "cuda" else None

    def look_up(
        self, out: torch.Tensor, codes: torch.Tensor, ids: torch.Tensor, first_id: int = 0
    ) -> torch.Tensor:
        """Fill `out`, `[*ids.shape, width]`. `codes` are the table's rows from `first_id` on.

        Any other id gets zeros, so that ranks can add up their shares.
        """
        return self._decode(out, codes, ids, first_id, None)

    def decode_gathered(
        self, out: torch.Tensor, codes: torch.Tensor, ids: torch.Tensor, places: torch.Tensor
    ) -> torch.Tensor:
        """The same, for rows that were fetched ahead: `places` has each id's in `codes`, or -1."""
        return self._decode(out, codes, ids, 0, _flat(places))

    def _decode(
        self,
        out: torch.Tensor,
        codes: torch.Tensor,
        ids: torch.Tensor,
        first_id: int,
        places: torch.Tensor | None,
    ) -> torch.Tensor:
        if not ids.numel():
            return out
        ids, rows = _flat(ids), out.view(ids.numel(), self.code.width)
        if self._kernels:
            stream = current_stream(out.device)
            with torch.cuda.device_of(out):
                self._kernels.decode_rows(codes, self._fields, ids, first_id, places, rows, stream)
            return out
        places = ids - first_id if places is None else places
        held = (places >= 0) & (places < len(codes))
        rows.zero_()[held] = self.code.decode(codes[places[held]], ids[held]).to(out.dtype)
        return out

    @cached_property
    def _fields(self) -> Any:
        known = {"width": self.code.width, "is_rotated": isinstance(self.code, TokenRows)}
        return as_fields(vars(self.code) | known)


def _flat(ids: torch.Tensor) -> torch.Tensor:
    return ids.long().contiguous().view(-1)
