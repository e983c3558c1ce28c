"""Dividing a card between the weights, the workspace and the KV cache, as the server will."""

from __future__ import annotations

import json
import tempfile
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from sglang_laguna.backend import MOST_PLANNED_ROWS
from sglang_laguna.backend.cache_sizes import CacheSizer, Card, UnknownCache
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.checkpoint.preview import preview
from sglang_laguna.errors import LagunaError
from sglang_laguna.fit import others
from sglang_laguna.fit.model import Model
from sglang_laguna.units import GIB

DEFAULT_CONTEXT = 32768
ALL_TO_ALL_FLAG, DRAFT_FLAG = "--moe-a2a-backend", "--speculative-algorithm"
_CACHE_TYPES = ("auto", "fp8_e4m3")
# An H100 shows this much less to CUDA than to nvidia-smi, and a process's context takes the second.
_DRIVER_BYTES, _CONTEXT_BYTES = int(0.47 * GIB), int(0.6 * GIB)
_NCCL_BYTES = int(0.75 * GIB)  # an allowance: it has not been measured
# What loading costs beyond the tensors: the allocator rounds them up, and kernels have code.
_OVERHEAD_BYTES = GIB // 4
_AMPLE_BYTES = 1024 * GIB
_USUAL_MEM_FRACTION = 0.8  # where SGLang cannot be asked


@dataclass(frozen=True)
class Cache:
    kv_cache_dtype: str
    kv_tokens: int | None  # `None` if SGLang's sizes are not known
    expert_bytes: int
    bpw: float | None  # for a model that is not yet converted: the largest that fits, or the least
    fits: bool


@dataclass(frozen=True)
class Fit:
    """Bytes are one rank's."""

    model_type: str
    converted: bool
    from_config: bool  # there were no headers, so the other weights were taken as 16-bit
    gpu_bytes: int
    tp_size: int
    ep_size: int
    mem_fraction_static: float
    usable_bytes: int  # for the weights, the workspace and the cache
    other_bytes: int
    workspace_bytes: int
    overhead_bytes: int
    host_bytes: int  # of tables that stay off the cards, over all ranks
    uncounted_flags: list[str]  # the server's, which this model takes and which need more memory
    context: int  # the tokens that must be left
    caches: list[Cache]
    unknown_cache: str | None  # why the sizes are not known
    fits: bool


def fit(
    name: str,
    revision: str | None = None,
    gpu_gib: float | None = None,
    tp_size: int | None = None,
    ep_size: int = 1,
    context: int | None = None,
    mem_fraction: float | None = None,
) -> Fit:
    cards = _cards_here() if gpu_gib is None else [Card(int(gpu_gib * GIB))]
    if gpu_gib is None and (wanted := tp_size or ep_size) > len(cards):
        raise LagunaError(
            f"{wanted} ranks need as many cards, and there are {len(cards)} here; "
            "give --gpu-gib to ask about others."
        )
    with preview(name, revision) as found:
        model, from_config = Model.of(found), not found.has_shards
        placement = _placement(model, tp_size, ep_size, len(cards))
    ranks = placement.ranks
    card = min(cards[:ranks], key=lambda card: card.total_bytes)
    free = card.total_bytes - _DRIVER_BYTES - _CONTEXT_BYTES - _NCCL_BYTES * (ranks > 1)
    sizers, unknown = _sizers(model, card, ranks, mem_fraction)
    first = next(iter(sizers.values()), None)
    mem_fraction = first.mem_fraction if first else mem_fraction or _USUAL_MEM_FRACTION
    mem_fraction = max(0, mem_fraction)  # the default keeps back more than a very small card has
    usable = max(0, int(free * mem_fraction))
    tables = first.host_tables if first else []
    on_host = {it for it in model.others if any(table in it.name for table in tables)}
    other = others.rank_bytes((it for it in model.others if it not in on_host), model.spec, ranks)
    rows = min(first.prefill_rows, MOST_PLANNED_ROWS) if first else MOST_PLANNED_ROWS
    workspace = model.workspace_bytes(placement, rows)
    needed = context or (1 if model.checkpoint else _default_context(model))

    def cache(label: str, experts: int, bpw: float | None = None) -> Cache:
        taken = experts + other + workspace + _OVERHEAD_BYTES
        if label not in sizers:
            return Cache(label, None, experts, bpw, taken < usable)
        tokens = _tokens(sizers[label], free, free - taken) if taken < usable else 0
        return Cache(label, tokens, experts, bpw, tokens >= needed)

    def at_largest_rate(label: str) -> Cache:
        def at(bpw: float) -> Cache:
            return cache(label, model.converted_bytes(placement, bpw), bpw)

        fitting = bisect_left(model.rates, True, key=lambda bpw: not at(bpw).fits)
        return at(model.rates[max(0, fitting - 1)])

    labels = list(sizers) or ["any"]
    if model.checkpoint:
        experts = model.expert_bytes(placement)
        caches = [cache(label, experts) for label in labels]
    else:
        caches = list(map(at_largest_rate, labels))
    return Fit(
        model_type=str(model.config["model_type"]),
        converted=model.checkpoint is not None,
        from_config=from_config,
        gpu_bytes=card.total_bytes,
        tp_size=ranks,
        ep_size=ep_size,
        mem_fraction_static=round(mem_fraction, 3),
        usable_bytes=usable,
        other_bytes=other,
        workspace_bytes=workspace,
        overhead_bytes=_OVERHEAD_BYTES,
        host_bytes=sum(it.nbytes for it in on_host),
        uncounted_flags=_uncounted_flags(model, ranks),
        context=needed,
        caches=caches,
        unknown_cache=None if sizers else unknown,
        fits=any(each.fits for each in caches),
    )


def _uncounted_flags(model: Model, ranks: int) -> list[str]:
    applies = {
        ALL_TO_ALL_FLAG: ranks > 1 and model.spec.family.all_to_all,
        DRAFT_FLAG: model.spec.draft_layers,
    }
    return [flag for flag, can_be_given in applies.items() if can_be_given]


def _cards_here() -> list[Card]:
    if not torch.cuda.is_available():
        raise LagunaError("There is no CUDA GPU here: give one card's memory with --gpu-gib.")
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [Card(it.total_memory + _DRIVER_BYTES, (it.major, it.minor)) for it in found]


def _placement(model: Model, tp_size: int | None, ep_size: int, cards: int) -> Placement:
    """Without a size, on as many of the cards as the model can use."""
    for size in range(cards, ep_size, -1) if tp_size is None else ():
        with suppress(LagunaError):
            return model.placement(size, ep_size)
    return model.placement(tp_size or ep_size, ep_size)


def _sizers(
    model: Model, card: Card, tp_size: int, mem_fraction: float | None
) -> tuple[dict[str, CacheSizer], str | None]:
    """By the type's name, those that SGLang can size; and why it cannot size another."""
    sizers, unknown = dict[str, CacheSizer](), None
    # SGLang knows no EXL3, and how the weights are stored changes no size of the cache.
    config = {key: it for key, it in model.config.items() if key != "quantization_config"}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = {
            key: it for key, it in text.items() if key != "quantization_config"
        }
    with tempfile.TemporaryDirectory(prefix="sglang-laguna-") as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for cache_type in _CACHE_TYPES:
            try:
                sizer = CacheSizer(Path(folder), card, tp_size, cache_type, mem_fraction)
                sizer.tokens(0, _AMPLE_BYTES)
            except UnknownCache as error:
                unknown = unknown or str(error).replace(folder, "MODEL")
                continue
            is_fp8 = sizer.dtype == torch.float8_e4m3fn
            sizers["fp8_e4m3" if is_fp8 else str(sizer.dtype).removeprefix("torch.")] = sizer
    return sizers, unknown


def _tokens(sizer: CacheSizer, free_before: int, free_after: int) -> int:
    try:
        return sizer.tokens(free_before, free_after)
    except UnknownCache:  # it has sized an ample cache, so it is memory that it lacks
        return 0


def _default_context(model: Model) -> int:
    longest = model.spec.text_config.get("max_position_embeddings")
    return (
        min(longest, DEFAULT_CONTEXT)
        if isinstance(longest, int) and longest > 0
        else DEFAULT_CONTEXT
    )
