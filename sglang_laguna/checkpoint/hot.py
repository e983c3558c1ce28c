"""Gathering a layer's hot experts from NVFP4 tensors that arrive in any order."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path

import numpy as np
import torch

from sglang_laguna.checkpoint.files import blame
from sglang_laguna.checkpoint.flavours import Flavour
from sglang_laguna.checkpoint.models import PROJECTIONS, ModelSpec
from sglang_laguna.checkpoint.sharding import Shard
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.experts import Experts
from sglang_laguna.formats.nvfp4 import GROUP, Nvfp4Matrix


class HotAssembler:
    """Holds one rank's share of one layer's hot experts, and nothing else. Safe under threads."""

    def __init__(
        self,
        spec: ModelSpec,
        flavour: Flavour,
        layer: int,
        hot: Iterable[int],
        shard: Shard,
        locate: Callable[[str], Path],
    ) -> None:
        """`locate` gives the file to name when a tensor is refused."""
        self._spec, self._flavour, self._layer, self._locate = spec, flavour, layer, locate
        self._channels = shard.channels(spec.width)
        self._ids = shard.owned(hot, spec.num_experts)
        self._slots = {expert: slot for slot, expert in enumerate(self._ids)}
        self._lock = threading.Lock()
        self._pending = set(product(self._ids, PROJECTIONS, flavour.weight_suffixes))
        count, width = len(self._ids), len(self._channels)
        self._stacks = {
            "gate": _empty_stack(count, width, spec.hidden),
            "up": _empty_stack(count, width, spec.hidden),
            "down": _empty_stack(count, spec.hidden, width),
        }

    def pending(self) -> list[tuple[int, str, str]]:
        """The expert, projection and suffix of each tensor that has yet to be added."""
        with self._lock:
            return sorted(self._pending)

    def add(self, expert: int, projection: str, suffix: str, tensor: torch.Tensor) -> None:
        """Take this rank's share of a whole tensor of the expert with the global id `expert`."""
        slot = self._slots.get(expert)
        if slot is None:
            return
        flavour = self._flavour
        prefix = self._spec.matrix_name(self._layer, expert, projection)
        with blame(self._locate(f"{prefix}.{suffix}")):
            flavour.check_layout(prefix, suffix, tensor, self._spec.matrix_shape(projection))
            if suffix not in flavour.weight_suffixes:
                return
            if suffix == flavour.global_scale:
                field, share = "multiplier", flavour.multiplier(prefix, tensor)
            elif suffix == flavour.codes:
                field, share = "codes", self._share(tensor, projection, 2)
            else:
                field, share = "scales", self._share(tensor, projection, GROUP)
                flavour.check_scales(prefix, share)
            key = expert, projection, suffix
            with self._lock:
                if key not in self._pending:
                    raise LagunaError(f"{prefix}.{suffix} was loaded twice.")
                self._pending.remove(key)
        # numpy copies on this thread alone, where torch would start a pool inside our pool.
        np.copyto(_as_bytes(getattr(self._stacks[projection], field)[slot]), _as_bytes(share))

    def finish(self) -> Experts[Nvfp4Matrix] | None:
        """Hand the experts over, once every `add` has returned. Call it only once."""
        if missing := self.pending():
            expert, projection, suffix = missing[0]
            name = f"{self._spec.matrix_name(self._layer, expert, projection)}.{suffix}"
            others = f", and so are {len(missing) - 1} more" if missing[1:] else ""
            raise LagunaError(f"{self._locate(name)}: the tensor {name} is missing{others}.")
        gate, up, down = (self._stacks.pop(projection) for projection in PROJECTIONS)
        return Experts(tuple(self._ids.values()), gate, up, down) if self._ids else None

    def _share(self, tensor: torch.Tensor, projection: str, inputs_a_column: int) -> torch.Tensor:
        start, stop = self._channels.start, self._channels.stop
        if projection == "down":
            return tensor[:, start // inputs_a_column : stop // inputs_a_column]
        return tensor[start:stop]


def hot_expert_bytes(spec: ModelSpec, tp_size: int = 1) -> int:
    """The codes, scales and global scales of one expert on one rank."""
    weights = spec.hidden * spec.width // tp_size
    return len(PROJECTIONS) * (weights // 2 + weights // GROUP + 4)


def _empty_stack(count: int, outputs: int, inputs: int) -> Nvfp4Matrix:
    # numpy asks for huge pages, which spares most of the page faults of filling these.
    codes, scales = (
        torch.from_numpy(np.empty((count, outputs, inputs // packing), np.uint8))
        for packing in (2, GROUP)
    )
    multiplier = torch.empty(count, dtype=torch.float32, device="cpu")
    return Nvfp4Matrix(codes, scales.view(torch.float8_e4m3fn), multiplier)


def _as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return torch.atleast_1d(tensor).view(torch.uint8).numpy()
