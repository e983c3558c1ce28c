"""Which experts and which intermediate channels a rank holds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import ROTATION


@dataclass(frozen=True)
class Shard:
    """TP cuts each expert's channels, and EP deals out runs of experts, both as SGLang does."""

    tp_rank: int = 0
    tp_size: int = 1
    ep_rank: int = 0
    ep_size: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.tp_rank < self.tp_size:
            raise LagunaError(f"TP rank {self.tp_rank} does not exist at TP size {self.tp_size}.")
        if not 0 <= self.ep_rank < self.ep_size:
            raise LagunaError(f"EP rank {self.ep_rank} does not exist at EP size {self.ep_size}.")

    @property
    def ranks(self) -> int:
        return self.tp_size * self.ep_size

    def channels(self, width: int) -> range:
        sizes = working_tp_sizes(width)
        if self.tp_size not in sizes:
            raise LagunaError(
                f"TP size {self.tp_size} cannot cut experts of width {width} into multiples of "
                f"{ROTATION} channels; the TP sizes that work are {', '.join(map(str, sizes))} "
                "(set --tp-size, or spread whole experts with --ep-size)."
            )
        share = width // self.tp_size
        return range(self.tp_rank * share, (self.tp_rank + 1) * share)

    def experts(self, num_experts: int) -> range:
        if num_experts % self.ep_size:
            raise LagunaError(
                f"EP size {self.ep_size} does not divide the {num_experts} experts; "
                "change --ep-size."
            )
        share = num_experts // self.ep_size
        return range(self.ep_rank * share, (self.ep_rank + 1) * share)

    def owned(self, ids: Iterable[int], num_experts: int) -> dict[int, int]:
        """Those of `ids` that this rank holds, in order, each with the id that it is routed by."""
        mine = self.experts(num_experts)
        return {expert: expert - mine.start for expert in sorted(ids) if expert in mine}


WHOLE = Shard()


def working_tp_sizes(width: int) -> list[int]:
    return [size for size in range(1, width // ROTATION + 1) if width % (size * ROTATION) == 0]
