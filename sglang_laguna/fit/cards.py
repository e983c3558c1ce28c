"""The cards that `fit` is asked about, and what a server finds free on them."""

from __future__ import annotations

import torch

from sglang_laguna.backend.cache_sizes import TargetCard
from sglang_laguna.errors import LagunaError
from sglang_laguna.units import GIB

_HOPPER, _DGX_SPARK = 90, 121
# An H100 shows this much less to CUDA than to nvidia-smi, and a process's context takes the second.
_DRIVER_BYTES, _CONTEXT_BYTES = int(0.47 * GIB), int(0.6 * GIB)
# In one pool the system and SGLang's processes come first. Public logs of DGX Sparks show
# 112 to 116 GiB free, of 121.7, when loading begins.
_SYSTEM_BYTES = 9 * GIB
# An allowance. A public log of eight H200s shows 2 GiB.
_NCCL_BYTES_A_RANK, _NCCL_RANKS = GIB // 4, range(3, 9)


def described_card(gib: float, arch: int | None, unified: bool) -> TargetCard:
    capability = divmod(arch or (_DGX_SPARK if unified else _HOPPER), 10)
    return TargetCard(int(gib * GIB), capability, unified)


def cards_here() -> list[TargetCard]:
    if not torch.cuda.is_available():
        raise LagunaError("There is no CUDA GPU here: give one card's memory with --gpu-gib.")
    cards = []
    for found in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        unified = bool(found.is_integrated)
        total = found.total_memory + (0 if unified else _DRIVER_BYTES)
        cards.append(TargetCard(total, (found.major, found.minor), unified))
    return cards


def free_bytes(card: TargetCard, ranks: int) -> int:
    """On an otherwise empty card, before any weight is loaded."""
    taken = _SYSTEM_BYTES if card.unified else _DRIVER_BYTES + _CONTEXT_BYTES
    if ranks > 1:
        taken += _NCCL_BYTES_A_RANK * min(max(ranks, _NCCL_RANKS[0]), _NCCL_RANKS[-1])
    return max(0, card.total_bytes - taken)
