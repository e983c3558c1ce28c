"""Reading a rank's share of a layer's tail files, in parallel, straight into stacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from sglang_laguna.checkpoint.sharding import Shard
from sglang_laguna.checkpoint.tail import (
    FIELD_DTYPES,
    TailFile,
    finite,
    open_tail_file,
    piece_width,
    slice_shapes,
    tail_path,
    tensor_name,
)
from sglang_laguna.checkpoint.tier_map import TierMap
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import TILE, Exl3Matrix
from sglang_laguna.formats.experts import Experts
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec
from sglang_laguna.storage.threads import in_parallel

_Stacks = dict[tuple[str, str], np.ndarray]  # by projection and field


@dataclass(frozen=True)
class LayerTail:
    """The tail files of one layer."""

    tail_dir: Path
    spec: ModelSpec
    tier_map: TierMap
    layer: int

    @cached_property
    def slices(self) -> int:
        with self._open_any(min(self.tier_map.layers[self.layer].tail)) as file:
            return file.slices

    def check(self, scales: bool = False) -> int:
        """Check every header, and the scale vectors if asked. Counts the uncalibrated experts."""

        def uncalibrated(expert: int) -> bool:
            with self._open(expert, slices) as file:
                if scales:
                    file.check_scales()
                return not file.calibrated

        tail = sorted(self.tier_map.layers[self.layer].tail)
        slices = self.slices if tail else 0
        return sum(in_parallel(uncalibrated, tail))

    def read(
        self, shard: Shard, advance: Callable[[], object] = lambda: None
    ) -> Experts[Exl3Matrix] | None:
        """This rank's share, on the CPU. `advance` is called after each file.

        The share is cut into equal pieces that each lie within one stored slice. Any such piece
        is a whole expert on its own channels, so the pieces are the result's slices.
        """
        plan, spec = self.tier_map.layers[self.layer], self.spec
        channels = shard.channels(spec.width)
        ids = shard.owned(plan.tail, spec.num_experts)
        if not ids:
            return None
        slices = self.slices
        width = piece_width(spec.width, slices, shard.tp_size)
        pieces = [divmod(start, spec.width // slices) for start in channels[::width]]
        stacks = {
            (projection, field): np.empty((len(ids), len(pieces), *shape), np.int16)
            for projection in PROJECTIONS
            for field, shape in slice_shapes(projection, spec.hidden, width, plan.bits).items()
        }

        def read_expert(place: tuple[int, int]) -> None:
            slot, expert = place
            with self._open(expert, slices) as file:
                _read_pieces(file, pieces, {key: stack[slot] for key, stack in stacks.items()})

        for _ in in_parallel(read_expert, enumerate(ids), shard.ranks):
            advance()
        self._check_scales(stacks, list(ids))
        gate, up, down = (_matrix(stacks, projection) for projection in PROJECTIONS)
        return Experts(tuple(ids.values()), gate, up, down)

    def _check_scales(self, stacks: _Stacks, experts: list[int]) -> None:
        for (_, field), stack in stacks.items():
            if field != "trellis":
                for slot in np.flatnonzero(~finite(stack).all(axis=(1, 2))):
                    with self._open_any(experts[slot]) as file:
                        file.check_scales()
                        raise LagunaError("the file changed while it was being read.")

    def _open_any(self, expert: int) -> AbstractContextManager[TailFile]:
        tier_map, layer = self.tier_map, self.layer
        path = tail_path(self.tail_dir, tier_map.tier, layer, expert)
        bits = tier_map.layers[layer].bits
        return open_tail_file(path, self.spec, layer, expert, bits, tier_map.conversion_id)

    @contextmanager
    def _open(self, expert: int, slices: int) -> Iterator[TailFile]:
        with self._open_any(expert) as file:
            if file.slices != slices:
                raise LagunaError(
                    f"the file has {file.slices} slices, but the layer's first has {slices}."
                )
            yield file


def _read_pieces(tail_file: TailFile, pieces: list[tuple[int, int]], stacks: _Stacks) -> None:
    """Fill one expert's stacks. A piece is given by its slice and its first channel in that."""
    file, runs = tail_file.file, []
    for (projection, field), stack in stacks.items():
        for out, (index, start) in zip(stack, pieces, strict=True):
            info = tail_file.tensors[tensor_name(projection, index, field)]
            if out.shape == info.shape:
                runs.append((info.offset, out))
            elif field != "trellis":
                runs.append((info.offset + start * out.itemsize, out))
            elif projection == "down":
                runs.append((info.offset + start // TILE * out.strides[0], out))
            else:  # a short run of every tile row: too many for a system call each
                np.copyto(out, file.mapped(info).numpy()[:, start // TILE :][:, : out.shape[1]])
    file.read_into(runs)


def _matrix(stacks: _Stacks, projection: str) -> Exl3Matrix:
    return Exl3Matrix(
        *(
            torch.from_numpy(stacks[projection, field]).view(dtype)
            for field, dtype in FIELD_DTYPES.items()
        )
    )
