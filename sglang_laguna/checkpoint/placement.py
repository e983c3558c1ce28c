"""What one rank holds: which expert is in each of its slots, and which of that one's channels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sglang_laguna.checkpoint.stored import ExpertForm, SliceForm, is_hot, slice_bytes
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.models.spec import padded


class Piece(NamedTuple):
    """A run of channels within one stored slice, which is again a whole expert on those."""

    slice: int
    offset: int  # within that slice
    channel: int  # within the expert


class Member(NamedTuple):
    slot: int  # the id that the rank's router gives
    expert: int  # the checkpoint's
    pieces: tuple[Piece, ...]


class Group(NamedTuple):
    """Experts that can be stacked: each has as many pieces, all of one form."""

    form: SliceForm
    members: tuple[Member, ...]

    @property
    def pieces(self) -> int:
        return len(self.members[0].pieces)

    @property
    def is_hot(self) -> bool:
        return is_hot((self.form,))

    def nbytes(self, hidden: int) -> int:
        return len(self.members) * self.pieces * slice_bytes(self.form, hidden)


@dataclass(frozen=True)
class Placement:
    """TP cuts each expert's channels, and EP deals out runs of slots, as SGLang does."""

    tp_rank: int = 0
    tp_size: int = 1
    ep_rank: int = 0
    ep_size: int = 1
    # The expert in each slot of all EP ranks, where they are shuffled or some have replicas.
    slots: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.tp_rank < self.tp_size:
            raise LagunaError(f"TP rank {self.tp_rank} does not exist at TP size {self.tp_size}.")
        if not 0 <= self.ep_rank < self.ep_size:
            raise LagunaError(f"EP rank {self.ep_rank} does not exist at EP size {self.ep_size}.")

    @property
    def ranks(self) -> int:
        return self.tp_size * self.ep_size

    def experts(self, num_experts: int) -> Sequence[int]:
        """The expert in each of this rank's slots."""
        slots = self.slots or range(num_experts)
        if len(slots) % self.ep_size:
            raise LagunaError(
                f"EP size {self.ep_size} does not divide the {len(slots)} experts"
                f"{' and replicas' if len(slots) > num_experts else ''}; "
                "change --ep-size."
            )
        share = len(slots) // self.ep_size
        return slots[self.ep_rank * share : (self.ep_rank + 1) * share]

    def channels(self, width: int, turn: int = 0) -> range:
        """Runs of 128 are dealt out evenly. Each `turn` gives the rest to the next ranks."""
        runs = padded(width) // ROTATION
        if self.tp_size > runs:
            raise LagunaError(
                f"TP size {self.tp_size} cannot give each rank {ROTATION} channels of experts of "
                f"width {width}; the TP sizes that work are {', '.join(map(str, tp_sizes(width)))} "
                "(set --tp-size, or spread whole experts with --ep-size)."
            )
        share, left = divmod(runs, self.tp_size)
        counts = [
            share + ((rank - turn * left) % self.tp_size < left) for rank in range(self.tp_size)
        ]
        start = sum(counts[: self.tp_rank])
        return range(start * ROTATION, (start + counts[self.tp_rank]) * ROTATION)

    def groups(self, forms: Sequence[ExpertForm], width: int) -> list[Group]:
        """This rank's share of a layer whose experts have `forms`."""
        experts = self.experts(len(forms))
        # Experts of one form take their turns together, so that bytes come out even too.
        order = {form: place for place, form in enumerate(Counter(forms))}
        by_form = sorted(range(len(experts)), key=lambda slot: order[forms[experts[slot]]])
        members: dict[tuple[SliceForm, int], list[Member]] = defaultdict(list)
        for turn, slot in enumerate(by_form):
            pieces: dict[SliceForm, list[Piece]] = defaultdict(list)
            for form, piece in _cut(forms[experts[slot]], self.channels(width, turn)):
                pieces[form].append(piece)
            for form, alike in pieces.items():
                members[form, len(alike)].append(Member(slot, experts[slot], tuple(alike)))
        return [Group(form, tuple(sorted(alike))) for (form, _), alike in members.items()]

    def coded_bytes(self, forms: Sequence[ExpertForm], hidden: int, width: int) -> list[int]:
        """By slot, what this rank holds of each expert's matrices, without their vectors."""
        sizes = [0] * len(self.experts(len(forms)))
        for group in self.groups(forms, width):
            weights = padded(hidden) * group.form.width * group.pieces
            size = sum(int(weights * encoding.bits) // 8 for encoding in group.form.encodings)
            for member in group.members:
                sizes[member.slot] += size
        return sizes


WHOLE = Placement()


def with_replicas(num_experts: int, replicas: int) -> tuple[int, ...]:
    """SGLang's slots where no placement is given: every expert in order, then the first again."""
    return tuple(slot % num_experts for slot in range(num_experts + replicas))


def tp_sizes(width: int) -> range:
    return range(1, padded(width) // ROTATION + 1)


def _cut(form: ExpertForm, channels: range) -> Iterator[tuple[SliceForm, Piece]]:
    first = 0
    for index, part in enumerate(form):
        start, stop = max(first, channels.start), min(first + part.width, channels.stop)
        if start < stop:
            yield part._replace(width=stop - start), Piece(index, start - first, start)
        first += part.width
