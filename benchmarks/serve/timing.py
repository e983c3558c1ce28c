"""What is asked of a server, and how its answers are timed. Every server is treated alike."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np

from sglang_laguna.errors import LagunaError

Prompts = list[list[int]]
# From prompts and a number of new tokens to news of them: a prompt's index, and its tokens so far.
Generate = Callable[[Prompts, int], Iterator[tuple[int, int]]]
Progress = Sequence[tuple[float, int]]  # of one request: seconds, and its tokens by then


@dataclass(frozen=True)
class Workload:
    requests: tuple[int, ...] = (1, 4, 16, 64)
    prompt_tokens: int = 32
    output_tokens: int = 192
    # Left out at both ends, where requests join and leave, and first calls compile or tune.
    untimed_tokens: int = 16
    spans: int = 5
    long_prompt_tokens: int = 4096
    long_prompts: int = 5
    routed_requests: int = 16  # the batch whose distinct experts are counted
    cache_tokens: int = 24576


def draw_prompts(count: int, length: int, vocab: int, seed: int = 0) -> Prompts:
    """The same for every server. No two share a beginning that a cache could reuse."""
    rng = random.Random(f"{count} {length} {seed}")
    return [rng.choices(range(vocab), k=length) for _ in range(count)]


def decode_rates(generate: Generate, workload: Workload, requests: int, vocab: int) -> list[float]:
    prompts = draw_prompts(requests, workload.prompt_tokens, vocab)
    return steady_rates(_watch(generate, prompts, workload.output_tokens), workload)


def steady_rates(batch: Sequence[Progress], workload: Workload) -> list[float]:
    """Tokens a second, in equal spans of the time when every request is under way."""
    first, last = workload.untimed_tokens, workload.output_tokens - workload.untimed_tokens
    curves = [np.array(progress).T for progress in batch]
    start = max(np.interp(first, tokens, seconds) for seconds, tokens in curves)
    end = min(np.interp(last, tokens, seconds) for seconds, tokens in curves)
    if end <= start:
        raise LagunaError(f"The server never ran all {len(batch)} requests at once.")
    bounds = np.linspace(start, end, workload.spans + 1)
    tokens_by = sum(np.interp(bounds, seconds, tokens) for seconds, tokens in curves)
    return [round(rate, 1) for rate in (np.diff(tokens_by) / np.diff(bounds)).tolist()]


def first_token_times(generate: Generate, workload: Workload, vocab: int) -> list[float]:
    """Milliseconds. One more prompt goes first, untimed."""
    times = []
    for seed in range(1 + workload.long_prompts):
        prompts = draw_prompts(1, workload.long_prompt_tokens, vocab, seed)
        # With one token, the time would include what a server does when a request ends.
        (progress,) = _watch(generate, prompts, 2)
        times.append(round(1e3 * progress[0][0], 1))
    return times[1:]


def mean_distinct(routes: np.ndarray) -> float:
    """Over the layers and steps of `[layers, requests, steps, top_k]`, the experts in use."""
    by_step = np.sort(routes.swapaxes(1, 2).reshape(len(routes), routes.shape[2], -1))
    return float(1 + (np.diff(by_step) != 0).sum(-1).mean())


def missed_bytes_a_step(steps: Sequence[tuple[int, int]], workload: Workload) -> dict[str, int]:
    """From each decode step's requests, and the bytes fetched until then."""
    runs = [list(run) for _, run in groupby(steps, key=itemgetter(0))]
    found = {}
    for requests in workload.requests:
        longest = max((run for run in runs if run[0][0] == requests), key=len)
        timed = longest[workload.untimed_tokens : -workload.untimed_tokens]
        found[str(requests)] = (timed[-1][1] - timed[0][1]) // (len(timed) - 1)
    return found


def _watch(generate: Generate, prompts: Prompts, new_tokens: int) -> list[Progress]:
    batch: list[list[tuple[float, int]]] = [[] for _ in prompts]
    reached, start = [0] * len(prompts), time.perf_counter()
    for index, tokens in generate(prompts, new_tokens):
        if tokens > reached[index]:
            reached[index] = tokens
            batch[index].append((time.perf_counter() - start, tokens))
    if min(reached) != new_tokens:
        raise LagunaError(f"A request ended after {min(reached)} of its {new_tokens} tokens.")
    return list(batch)
