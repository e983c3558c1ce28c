"""Which of a rank's experts start on the card, and which have a copy in host memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

# One for the layer that computes, and one for the next. Each takes all that a layer can miss.
STAGING_BUFFERS = 2

Sizes: TypeAlias = Mapping[int, Sequence[int]]  # bytes, by layer and expert
Shares: TypeAlias = Mapping[int, Sequence[float]]  # of the tokens that choose each expert


@dataclass(frozen=True)
class LayerPlan:
    sizes: Sequence[int]
    shares: Sequence[float]
    absent: frozenset[int]  # from the card
    on_host: frozenset[int]  # those, and the ones that they may evict

    def nbytes(self, experts: frozenset[int]) -> int:
        return sum(self.sizes[expert] for expert in experts)


@dataclass(frozen=True)
class Residency:
    layers: dict[int, LayerPlan]

    @property
    def absent_bytes(self) -> int:
        """The least that the host must hold."""
        return sum(it.nbytes(it.absent) for it in self.layers.values())

    @property
    def host_bytes(self) -> int:
        return sum(it.nbytes(it.on_host) for it in self.layers.values())

    @property
    def buffer_bytes(self) -> int:
        return max(it.nbytes(it.absent) for it in self.layers.values())

    @property
    def cache_bytes(self) -> int:
        """On the card, with the staging buffers."""
        return self.host_bytes - self.freed_bytes

    @property
    def freed_bytes(self) -> int:
        return self.absent_bytes - STAGING_BUFFERS * self.buffer_bytes

    @property
    def card_bytes(self) -> int:
        return sum(sum(it.sizes) for it in self.layers.values()) - self.freed_bytes


class _Departure(NamedTuple):
    layer_bytes: int  # that have left its layer, with it
    layer: int
    expert: int


def most_freed_bytes(sizes: Sizes, shares: Shares | None = None) -> int:
    return max([0, *_freed(sizes, _departures(sizes, shares or {}))])


def plan_residency(
    sizes: Sizes, freed_bytes: int, host_bytes: float, shares: Shares | None = None
) -> Residency | None:
    """`None` if so much cannot be freed. Only the absent experts may exceed `host_bytes`."""
    shares = shares or {}
    order = _departures(sizes, shares)
    enough = (count for count, it in enumerate(_freed(sizes, order), 1) if it >= freed_bytes)
    if (count := next(enough, None)) is None:
        return None
    absent: dict[int, set[int]] = {layer: set() for layer in sizes}
    on_host: dict[int, set[int]] = {layer: set() for layer in sizes}
    absent_sizes = set()
    for turn, (_, layer, expert) in enumerate(order):
        size = sizes[layer][expert]
        if turn < count:
            absent[layer].add(expert)
            absent_sizes.add((layer, size))
        # Only an expert of its own size evicts it.
        elif size > host_bytes or (layer, size) not in absent_sizes:
            continue
        on_host[layer].add(expert)
        host_bytes -= size
    return Residency(
        {
            layer: LayerPlan(
                own,
                shares.get(layer, [0] * len(own)),
                frozenset(absent[layer]),
                frozenset(on_host[layer]),
            )
            for layer, own in sizes.items()
        }
    )


def _departures(sizes: Sizes, shares: Shares) -> list[_Departure]:
    """Every layer gives up equal bytes, which keeps the staging buffers small."""
    order = []
    for layer, own in sizes.items():
        gone = 0
        for expert in _least_used_first(own, shares.get(layer, [0] * len(own))):
            gone += own[expert]
            order.append(_Departure(gone, layer, expert))
    return sorted(order)


def _least_used_first(sizes: Sequence[int], shares: Sequence[float]) -> list[int]:
    """Among equals the sizes take turns, so that each keeps its share of the cache."""
    counts, seen, keys = Counter(sizes), Counter[int](), {}
    for expert, size in enumerate(sizes):
        seen[size] += 1
        keys[expert] = shares[expert], seen[size] / (counts[size] + 1)
    return sorted((expert for expert in keys if sizes[expert]), key=keys.__getitem__)


def _freed(sizes: Sizes, order: Sequence[_Departure]) -> Iterator[int]:
    gone = 0
    for layer_bytes, layer, expert in order:
        gone += sizes[layer][expert]
        yield gone - STAGING_BUFFERS * layer_bytes
