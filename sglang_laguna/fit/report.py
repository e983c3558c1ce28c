"""Dividing a card between the weights, the workspace and the KV cache, as the server will."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from sglang_laguna.backend import MOST_PLANNED_ROWS, SHARED_MEMORY_REFUSAL
from sglang_laguna.backend.cache_sizes import CacheSizer, TargetCard, UnknownCache, cache_sizers
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.checkpoint.preview import preview
from sglang_laguna.convert.options import default_linear_bits
from sglang_laguna.errors import LagunaError
from sglang_laguna.fit import others
from sglang_laguna.fit.cards import cards_here, free_bytes
from sglang_laguna.fit.launch_line import ALL_TO_ALL_FLAG, DRAFT_FLAG, LaunchLine
from sglang_laguna.fit.model import Model
from sglang_laguna.fit.offload import Offload, most_gib, offload
from sglang_laguna.units import GIB

DEFAULT_CONTEXT = 32768
# What loading costs beyond the tensors: the allocator rounds them up, and kernels have code.
_OVERHEAD_BYTES = GIB // 4


@dataclass(frozen=True)
class Question:
    model: str
    revision: str | None = None
    card: TargetCard | None = None  # `None` for those that are here
    tp_size: int | None = None
    ep_size: int | None = None
    mem_fraction: float | None = None
    context: int | None = None
    linear_bits: int | None = None
    offload_gib: int | None = None
    flags: Sequence[str] = ()  # the server's


@dataclass(frozen=True)
class Cache:
    kv_cache_dtype: str
    kv_tokens: int | None  # `None` if SGLang's sizes are not known
    expert_bytes: int  # on the card
    other_bytes: int
    bpw: float | None  # for a model that is not yet converted: the largest that fits, or the least
    linear_bits: int | None  # that go with `bpw`
    fits: bool | None  # `None` if that is not known; then no rate is either


@dataclass(frozen=True)
class Fit:
    """Bytes are one rank's."""

    model_type: str
    converted: bool
    from_config: bool  # there were no headers, so the sizes are transformers'
    gpu_bytes: int
    unified_memory: bool
    tp_size: int
    ep_size: int
    mem_fraction_static: float
    usable_bytes: int  # for the weights, the workspace and the cache
    other_bytes: int  # the least of the caches'
    decoding_adds_bytes: int  # among those: what trellises grow by, where they are held in 16 bits
    workspace_bytes: int
    overhead_bytes: int
    host_bytes: int  # of tables in the host's memory, over all ranks
    uncounted_flags: list[str]  # the server's, which this model takes and which need more memory
    given_uncounted_flags: list[str]
    context: int  # the tokens that must be left
    caches: list[Cache]
    unknown_cache: str | None  # why the sizes are not known
    fits: bool | None
    offload: Offload | None  # as it was asked for
    least_offload: Offload | None  # that would make a model fit, if it does not
    least_offload_cache: Cache | None  # with that


def fit(question: Question) -> Fit:
    cards = [question.card] if question.card else cards_here()
    with preview(question.model, question.revision) as found:
        model = Model.of(found)  # before SGLang is imported, which changes transformers
        line = _launch_line(question)
        if line.fields.get("revision", question.revision) != question.revision and found.snapshot:
            raise LagunaError("Give --revision to fit itself, before the `--`.")
        if question.linear_bits and model.checkpoint:
            raise LagunaError(f"--linear-bits is for a source, but {question.model} is converted.")
        placement = _placement(model, line, None if question.card else cards)
        from_config = not found.has_shards
    card = min(cards[: placement.ranks], key=lambda card: card.total_bytes)
    if line.offload_gib and card.unified:
        raise LagunaError(SHARED_MEMORY_REFUSAL)
    rank = _Rank(model, placement, card, line, question, offloads=line.offload_gib > 0)
    caches = [rank.cache(label, line.offload_gib) for label in rank.sizers or ["any"]]
    smallest = min(caches, key=lambda cache: cache.other_bytes)
    held = rank.held_weights(smallest.linear_bits)
    verdicts = {cache.fits for cache in caches}
    asked = rank.offload(line.offload_gib, min(caches, key=lambda cache: cache.expert_bytes))
    least: tuple[Offload | None, Cache | None] = None, None
    if verdicts == {False} and not card.unified:
        least = _Rank(model, placement, card, line, question, offloads=True).least_offload()
    return Fit(
        model_type=str(model.config["model_type"]),
        converted=model.checkpoint is not None,
        from_config=from_config,
        gpu_bytes=card.total_bytes,
        unified_memory=card.unified,
        tp_size=placement.ranks,
        ep_size=placement.ep_size,
        mem_fraction_static=round(rank.mem_fraction, 3),
        usable_bytes=rank.usable,
        other_bytes=smallest.other_bytes,
        decoding_adds_bytes=others.decoding_adds(held, model.spec, placement.ranks),
        workspace_bytes=rank.workspace,
        overhead_bytes=_OVERHEAD_BYTES,
        host_bytes=sum(it.nbytes for it in model.others if rank.place_of(it) == "host"),
        uncounted_flags=line.uncounted if line.is_given else _uncounted_flags(model, placement),
        given_uncounted_flags=line.uncounted,
        context=rank.context,
        caches=caches,
        unknown_cache=None if rank.sizers else rank.unknown,
        fits=True in verdicts or (None if None in verdicts else False),
        offload=asked,
        least_offload=least[0],
        least_offload_cache=least[1],
    )


class _Rank:
    """The fullest rank, on the smallest card."""

    def __init__(
        self,
        model: Model,
        placement: Placement,
        card: TargetCard,
        line: LaunchLine,
        question: Question,
        offloads: bool,
    ) -> None:
        self._model, self._placement, self._card, self._line = model, placement, card, line
        fields = line.fields | {"tp_size": placement.ranks}
        if offloads:  # as the server does, which raises SGLang's default --mem-fraction-static
            fields["disable_prefill_cuda_graph"] = True
        if line.is_given:
            fields.setdefault("kv_cache_dtype", model.usual_cache)
        self.sizers, self.unknown = cache_sizers(model.config, card, fields)
        self._sizer = first = next(iter(self.sizers.values()), None)
        # SGLang's default keeps back more than a very small card has.
        self.mem_fraction: float = (
            max(0, first.mem_fraction) if first else fields.get("mem_fraction_static", 1)
        )
        self._free = free_bytes(card, placement.ranks)
        self.usable = int(self._free * self.mem_fraction)
        rows = first.prefill_rows if first and first.prefill_rows > 0 else MOST_PLANNED_ROWS
        self.workspace = model.workspace_bytes(placement, min(rows, MOST_PLANNED_ROWS))
        context = question.context or fields.get("context_length")
        self.context: int = context or _default_context(model)
        self._linear_bits = question.linear_bits
        self._held: dict[int | None, list[others.Weight]] = {}

    def place_of(self, weight: others.Weight) -> str:
        places = self._sizer.table_places if self._sizer else {}
        return next((place for table, place in places.items() if table in weight.name), "card")

    def cache(self, label: str, offload_gib: int) -> Cache:
        if self._model.checkpoint:
            found = self._beside(label, max(0, self._expert_bytes - offload_gib * GIB))
        else:
            found = self._at_largest_rate(label, offload_gib)
        if found.fits is None or (found.fits and self._line.uncounted):
            return replace(found, bpw=None, fits=None)
        return found

    def offload(self, gib: int, cache: Cache) -> Offload | None:
        if not gib:
            return None
        sizes = self._model.expert_sizes(self._placement, cache.bpw or self._model.rates[0])
        if gib > (most := most_gib(sizes)):
            raise LagunaError(
                f"--cpu-offload-gb {gib} leaves too small a cache for one step: the card must "
                f"keep room for two layers of experts. The most is {most}."
            )
        return offload(sizes, gib)

    def least_offload(self) -> tuple[Offload | None, Cache | None]:
        """With the first type of cache for which any will do."""
        sizes = self._model.expert_sizes(self._placement, self._model.rates[0])
        values = range(1, most_gib(sizes) + 1)
        for label in self.sizers:
            short = bisect_left(values, True, key=lambda gib: bool(self.cache(label, gib).fits))
            if short < len(values):
                return offload(sizes, values[short]), self.cache(label, values[short])
        return None, None

    @cached_property
    def _expert_bytes(self) -> int:
        return self._model.expert_bytes(self._placement)

    def _at_largest_rate(self, label: str, offload_gib: int) -> Cache:
        def at(bpw: float) -> Cache:
            experts = max(0, self._model.converted_bytes(self._placement, bpw) - offload_gib * GIB)
            return self._beside(label, experts, bpw, self._linear_bits or default_linear_bits(bpw))

        rates = self._model.rates
        fitting = bisect_left(rates, True, key=lambda bpw: not at(bpw).fits)
        return at(rates[max(0, fitting - 1)])

    def held_weights(self, linear_bits: int | None) -> list[others.Weight]:
        """The other weights that take the card's memory."""
        if linear_bits not in self._held:
            model = self._model
            weights = model.converted_others(linear_bits) if linear_bits else model.others
            elsewhere = {"file"} if self._card.unified else {"file", "host"}
            self._held[linear_bits] = [it for it in weights if self.place_of(it) not in elsewhere]
        return self._held[linear_bits]

    def _beside(
        self, label: str, experts: int, bpw: float | None = None, bits: int | None = None
    ) -> Cache:
        other = others.rank_bytes(self.held_weights(bits), self._model.spec, self._placement.ranks)
        taken = experts + other + self.workspace + _OVERHEAD_BYTES
        if label not in self.sizers:
            # Where the tables lie is not known either.
            is_over = taken >= self.usable and not self._model.spec.tables
            return Cache(label, None, experts, other, bpw, bits, False if is_over else None)
        tokens = _tokens(self.sizers[label], self._free, taken) if taken < self.usable else 0
        return Cache(label, tokens, experts, other, bpw, bits, tokens >= self.context)


def _launch_line(question: Question) -> LaunchLine:
    options = {"tp_size": question.tp_size, "ep_size": question.ep_size}
    sizes = {"mem_fraction_static": question.mem_fraction, "cpu_offload_gb": question.offload_gib}
    return LaunchLine.of(question.flags, options | sizes)


def _uncounted_flags(model: Model, placement: Placement) -> list[str]:
    applies = {
        ALL_TO_ALL_FLAG: placement.ranks > 1 and model.spec.family.all_to_all,
        DRAFT_FLAG: model.spec.draft_layers,
    }
    return [flag for flag, can_be_given in applies.items() if can_be_given]


def _placement(model: Model, line: LaunchLine, cards: list[TargetCard] | None) -> Placement:
    """Without a size, on as many of the `cards` that are here as the model can use."""
    tp_size, ep_size = line.fields.get("tp_size"), line.fields.get("ep_size", 1)
    if cards and (wanted := tp_size or ep_size) > len(cards) * line.fields.get("nnodes", 1):
        raise LagunaError(
            f"{wanted} ranks need as many cards, and there are {len(cards)} here; "
            "give --gpu-gib to ask about others."
        )
    for size in range(len(cards), ep_size, -1) if cards and tp_size is None else ():
        with suppress(LagunaError):
            return model.placement(size, ep_size)
    return model.placement(tp_size or ep_size, ep_size)


def _tokens(sizer: CacheSizer, free: int, taken: int) -> int:
    try:
        return sizer.tokens(free, free - taken)
    except UnknownCache:  # it has sized an ample cache, so it is memory that it lacks
        return 0


def _default_context(model: Model) -> int:
    if model.checkpoint:
        return 1
    longest = model.spec.text_config.get("max_position_embeddings")
    if isinstance(longest, int) and longest > 0:
        return min(longest, DEFAULT_CONTEXT)
    return DEFAULT_CONTEXT
