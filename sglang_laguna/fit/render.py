"""The text that `sglang-laguna fit` prints."""

from __future__ import annotations

from collections.abc import Iterator

from sglang_laguna.fit.launch_line import UNCOUNTED
from sglang_laguna.fit.offload import Offload
from sglang_laguna.fit.report import Cache, Fit
from sglang_laguna.units import GIB


def render(fit: Fit) -> str:
    return "\n".join([*_memory(fit), "", *_caches(fit), *_notes(fit)])


def refusal(fit: Fit) -> str:
    if fit.fits is None:
        question = "whether this model fits" if fit.converted else "which --bpw fits"
        if fit.unknown_cache:
            cause = f"SGLang could not size its KV cache ({fit.unknown_cache})"
        else:
            cause = f"what {' and '.join(fit.given_uncounted_flags)} takes is not counted"
        return f"It is not known {question}: {cause}."
    what = "The weights leave" if fit.converted else f"Even --bpw {fit.caches[0].bpw:g} leaves"
    room = "a KV cache" if fit.context == 1 else f"{fit.context:,} KV tokens"
    taken = fit.caches[0].expert_bytes + fit.other_bytes + fit.workspace_bytes + fit.overhead_bytes
    remedy = "It takes more cards, or larger ones."
    if fit.usable_bytes and (share := fit.mem_fraction_static * taken / fit.usable_bytes) < 1:
        remedy = (
            "Try more cards, or raise --mem-fraction-static, of which the weights take "
            f"{share:.2f}; what lies above it is for activations and CUDA graphs."
        )
    if fit.context > 1 and taken < fit.usable_bytes:
        remedy = f"Ask for less with --context, or make room. {remedy}"
    if (least := fit.least_offload) and (cache := fit.least_offload_cache):
        remedy = (
            f"It fits with --cpu-offload-gb {least.gib} or more, which leaves {cache.kv_tokens:,} "
            f"{cache.kv_cache_dtype} tokens and {_host_memory(least)}. "
            f"Otherwise, {remedy[0].lower()}{remedy[1:]}"
        )
    return f"{what} no room for {room}. {remedy}"


def _host_memory(offload: Offload) -> str:
    return (
        f"needs {offload.least_host_bytes / GIB:.1f} GiB of host memory for each rank "
        f"({offload.most_host_bytes / GIB:.1f} for the largest cache)"
    )


def _memory(fit: Fit) -> Iterator[str]:
    flags = f"--tp-size {fit.tp_size}" + f" --ep-size {fit.ep_size}" * (fit.ep_size > 1)
    flags += f" --cpu-offload-gb {fit.offload.gib}" if fit.offload else ""
    yield f"Model  {fit.model_type}{'' if fit.converted else ', not yet converted'}"
    yield (
        f"Cards  {fit.tp_size} of {fit.gpu_bytes / GIB:.1f} GiB, with {flags} "
        f"--mem-fraction-static {fit.mem_fraction_static:g}"
    )
    rows = {"Usable": fit.usable_bytes}
    if fit.converted:
        rows["Experts"] = fit.caches[0].expert_bytes
    rows |= {"Other weights": fit.other_bytes, "Workspace": fit.workspace_bytes}
    rows["Overhead"] = fit.overhead_bytes
    left = "Left for the KV cache" if fit.converted else "Left for experts and KV"
    rows[left] = 2 * fit.usable_bytes - sum(rows.values())
    yield ""
    yield f"{'On each rank':24}{'GiB':>9}"
    yield from (f"{name:24}{nbytes / GIB:9.2f}" for name, nbytes in rows.items())


def _caches(fit: Fit) -> Iterator[str]:
    def tokens(cache: Cache) -> str:
        if cache.kv_tokens is None:
            return "not known"
        return f"{'under ' * (cache.fits is None)}{cache.kv_tokens:,}"

    if fit.converted:
        yield f"{'KV cache':12}{'Tokens':>21}"
        yield from (f"{cache.kv_cache_dtype:12}{tokens(cache):>21}" for cache in fit.caches)
        return
    rates = f"{'Largest --bpw':>14}{'--linear-bits':>15}"
    yield f"{'KV cache':12}{rates}{'Experts, GiB':>15}{'Tokens':>14}"
    for cache in fit.caches:
        figures = f"{'not known' if cache.fits is None else 'none':>14}"
        if cache.fits:
            figures = f"{cache.bpw:14g}{cache.linear_bits:15}"
            figures += f"{cache.expert_bytes / GIB:15.2f}{tokens(cache):>14}"
        yield f"{cache.kv_cache_dtype:12}{figures}"
    if fit.fits is not None:
        yield f"Each must leave {fit.context:,} tokens (--context)."


def _notes(fit: Fit) -> Iterator[str]:
    for flag in fit.uncounted_flags:
        yield f"{flag} takes more than is counted here: {UNCOUNTED[flag][1]}."
    if fit.offload:
        yield f"Offloading {_host_memory(fit.offload)}."
    if fit.decoding_adds_bytes > 0:
        added = fit.decoding_adds_bytes / GIB
        yield f"Trellises that are held in 16 bits add {added:.2f} GiB to the other weights."
    if fit.host_bytes:
        tables = (
            f"SGLang keeps {fit.host_bytes / GIB:.1f} GiB of n-gram tables in the host's memory"
        )
        if fit.unified_memory:
            yield f"{tables}, which is the card's too. The other weights include them."
        else:
            yield f"{tables}. If the card shares that, as a DGX Spark does, add --unified-memory."
    if fit.from_config:
        yield "There are no shards, so the sizes come from the config alone."
