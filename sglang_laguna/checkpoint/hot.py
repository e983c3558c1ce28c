"""Reading one rank's share of a layer's hot experts."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

import numpy as np
import torch

from sglang_laguna.checkpoint.base import Base
from sglang_laguna.checkpoint.nvfp4_layouts import Nvfp4Layout
from sglang_laguna.checkpoint.sharding import Shard
from sglang_laguna.formats.experts import Experts
from sglang_laguna.formats.nvfp4 import GROUP, Nvfp4Matrix
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.threads import in_parallel


def read_hot(
    base: Base, spec: ModelSpec, flavour: Nvfp4Layout, layer: int, hot: Iterable[int], shard: Shard
) -> Experts[Nvfp4Matrix] | None:
    channels, ids = shard.channels(spec.width), shard.owned(hot, spec.num_experts)
    stacks = {
        "gate": _empty_stack(len(ids), len(channels), spec.hidden),
        "up": _empty_stack(len(ids), len(channels), spec.hidden),
        "down": _empty_stack(len(ids), spec.hidden, len(channels)),
    }

    def read(key: tuple[tuple[int, int], str, str]) -> None:
        (slot, expert), projection, suffix = key
        prefix, stack = spec.matrix_name(layer, expert, projection), stacks[projection]
        tensor = base.mapped(f"{prefix}.{suffix}")
        with errors_at(base.path(f"{prefix}.{suffix}")):
            flavour.check_layout(prefix, suffix, tensor, spec.matrix_shape(projection))
            if suffix == flavour.global_scale:
                target, share = stack.multiplier, flavour.multiplier(prefix, tensor)
            elif suffix == flavour.codes:
                target, share = stack.codes, _share(tensor, projection, channels, 2)
            else:
                target, share = stack.scales, _share(tensor, projection, channels, GROUP)
                flavour.check_scales(prefix, share)
        # numpy copies on this thread alone, where torch would start a pool inside our pool.
        np.copyto(_as_bytes(target[slot]), _as_bytes(share))

    keys = product(enumerate(ids), PROJECTIONS, flavour.weight_suffixes)
    list(in_parallel(read, keys, shard.ranks))
    return Experts(tuple(ids.values()), *stacks.values()) if ids else None


def hot_expert_bytes(spec: ModelSpec, tp_size: int = 1) -> int:
    """The codes, scales and global scales of one expert on one rank."""
    weights = spec.hidden * spec.width // tp_size
    return len(PROJECTIONS) * (weights // 2 + weights // GROUP + 4)


def _share(tensor: torch.Tensor, projection: str, channels: range, packing: int) -> torch.Tensor:
    if projection == "down":
        return tensor[:, channels.start // packing : channels.stop // packing]
    return tensor[channels.start : channels.stop]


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
