"""What `--cpu-offload-gb` may ask for. The launcher checks it, and each worker plans by it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import inf
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import declare_resolution

from sglang_laguna.backend import NAME, OFFLOAD_FLAG, SHARED_MEMORY_REFUSAL, compat
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.environment import HOST_SETTING, host_limit_bytes
from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.residency.plan import (
    Residency,
    Shares,
    Sizes,
    most_freed_bytes,
    plan_residency,
)
from sglang_laguna.units import GIB

UNIT = GIB  # as in SGLang
# What a rank leaves of the host's memory: for its processes, and for a layer as read and as packed.
_PROCESS_BYTES, _LOADING_LAYERS = 3 * GIB, 2


def offloaded_gib(server_args: Any) -> int:
    """As it was given: `take_over_flag` hides it from the resolved arguments."""
    return int(server_args.cpu_offload_gb or 0)


def take_over_flag(server_args: Any, cards: Sequence[int]) -> int:
    """SGLang would offload other weights for it. Returns its value."""
    if (gib := offloaded_gib(server_args)) < 0:
        raise LagunaError(f"{OFFLOAD_FLAG} is {gib}, but must be 0 or more.")
    if gib:
        host_limit_bytes()
        if any(torch.cuda.get_device_properties(card).is_integrated for card in cards):
            raise LagunaError(SHARED_MEMORY_REFUSAL)
        # A prefill in a graph cannot fetch a layer ahead. An explicit backend still overrides this.
        declare_resolution(server_args, NAME, cpu_offload_gb=0, disable_prefill_cuda_graph=True)
    return gib


def check_offloading(
    arguments: Any, gib: int, checkpoint: Checkpoint, placement: Placement
) -> None:
    """`placement` is any rank's. Only its worker knows the layers of a pipeline stage."""
    layers = set(checkpoint.layers).difference(checkpoint.spec.draft_layers)
    if not layers:
        raise LagunaError(f"{checkpoint.model_dir} has no experts that {OFFLOAD_FLAG} can move.")
    if arguments.pp_size > 1:
        return
    host_bytes = host_share(arguments, checkpoint)
    for tp_rank, ep_rank in product(range(placement.tp_size), range(placement.ep_size)):
        own = replace(placement, tp_rank=tp_rank, ep_rank=ep_rank)
        plan_offloading(expert_sizes(checkpoint, dict.fromkeys(layers, own)), gib, host_bytes, {})


def expert_sizes(checkpoint: Checkpoint, placements: Mapping[int, Placement]) -> Sizes:
    spec = checkpoint.spec
    return {
        layer: placement.coded_bytes(checkpoint.forms(layer), spec.hidden, spec.width)
        for layer, placement in placements.items()
    }


def host_share(arguments: Any, checkpoint: Checkpoint) -> int:
    """Of the host's free memory, for each of its ranks. Ask before any of them loads."""
    free = compat.free_host_bytes()
    if arguments.ple_offload_embedding and arguments.ple_offload_backend != "file":
        tables = set(checkpoint.spec.table_tensors).intersection(checkpoint.layout.other_names)
        free -= sum(checkpoint.tensors.info(name).nbytes for name in tables)
    ranks: int = arguments.tp_size * arguments.pp_size * arguments.dp_size // arguments.nnodes
    return free // max(1, ranks)


def plan_offloading(sizes: Sizes, gib: int, host_bytes: int, shares: Shares) -> Residency:
    """`host_bytes` is what `host_share` gave."""
    free = max(0, host_bytes - _PROCESS_BYTES - _LOADING_LAYERS * max(map(sum, sizes.values())))
    limit = min(free, host_limit_bytes())

    def host_need(gib: int) -> float:
        residency = plan_residency(sizes, gib * UNIT, 0, shares)
        return residency.absent_bytes if residency else inf

    residency = plan_residency(sizes, gib * UNIT, limit, shares)
    if residency and residency.host_bytes <= limit:
        return residency
    values = range(1, min(gib, most_freed_bytes(sizes, shares) // UNIT) + 1)
    most = bisect_left(values, True, key=lambda value: host_need(value) > limit)
    remedy = f"use {OFFLOAD_FLAG} {most} or less" if most else f"remove {OFFLOAD_FLAG}"
    if residency is None:
        total = sum(map(sum, sizes.values()))
        raise LagunaError(
            f"{OFFLOAD_FLAG} {gib} leaves too small a cache for one step. A rank has "
            f"{total / UNIT:.1f} GiB of routed experts, and the card must keep room for two "
            f"layers of them: {remedy}."
        )
    found, other = f"{limit / UNIT:.1f} GiB are free for it", "free more"
    if limit < free:
        found, other = f"{HOST_SETTING} allows {limit / UNIT:.1f}", "raise that"
    raise LagunaError(
        f"{OFFLOAD_FLAG} {gib} needs {residency.absent_bytes / UNIT:.1f} GiB of host memory for "
        f"each rank, but {found}: {other}, or {remedy}."
    )
