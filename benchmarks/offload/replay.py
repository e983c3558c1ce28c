"""How often the cache of experts would miss on Granite's real routes. Needs no GPU."""

from __future__ import annotations

import argparse
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.provenance import RESULTS
from benchmarks.report.tables import markdown
from sglang_laguna.convert.data.defaults import corpus_documents
from sglang_laguna.ops.residency.reference import Policy
from sglang_laguna.ops.residency.state import decay_shift_for
from sglang_laguna.storage.files import write_json

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGES, TOKENS = 16, 384
REQUESTS, SHARES = (1, 4), (0.25, 0.5, 0.75)

Steps: TypeAlias = Sequence[set[int]]  # the experts that one layer needs


def record_routes() -> torch.Tensor:
    """`[passage, token, layer, top_k]`, on text that calibration leaves out."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    drawn = random.Random(0).sample(corpus_documents(held_out=True), 4 * PASSAGES)
    rows = [ids[:TOKENS] for text in drawn if len(ids := tokenizer(text).input_ids) >= TOKENS]
    loaded: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    chosen = []
    for layer in loaded.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(lambda *it: chosen.append(it[-1][0]))
    with torch.inference_mode():
        loaded.model(torch.tensor(rows[:PASSAGES]))
    return torch.stack(chosen, 1).unflatten(0, (PASSAGES, TOKENS))


def decode_steps(routes: torch.Tensor, requests: int) -> Steps:
    """Of one layer's `[passage, token, top_k]`, if so many passages were written at a time."""
    batches = routes.unflatten(0, (-1, requests)).transpose(1, 2)
    return list(map(set, batches.flatten(2).flatten(0, 1).tolist()))


def most_used(steps: Steps, count: int) -> set[int]:
    uses = Counter(expert for step in steps for expert in step)
    return {expert for expert, _ in uses.most_common(count)}


def fixed_misses(steps: Steps, held: set[int]) -> int:
    return sum(len(step - held) for step in steps)


def our_misses(steps: Steps, places: int, experts: int, top_k: int) -> int:
    """From a cache that no record has warmed."""
    held, ones = [int(expert < places) for expert in range(experts)], [1] * experts
    policy, misses = Policy(ones, ones, held, [0] * experts, decay_shift_for(experts, top_k)), 0
    for step in steps:
        misses += len(policy.misses(step))
        policy.step(step)
    return misses


def least_recent_misses(steps: Steps, places: int) -> int:
    held, misses = list(range(places)), 0
    for step in steps:
        misses += len(step.difference(held))
        held = sorted([*held, *step.difference(held)], key=lambda it: it not in step)[:places]
    return misses


def fewest_misses(steps: Steps, places: int) -> int:
    """Belady's rule: keep what is needed soonest. It may choose what it starts with, too."""
    upcoming: dict[int, list[int]] = {}
    for time in reversed(range(len(steps))):
        for expert in steps[time]:
            upcoming.setdefault(expert, [len(steps)]).append(time)

    def soonest(experts: Iterable[int]) -> set[int]:
        return set(sorted(experts, key=lambda expert: upcoming[expert][-1])[:places])

    held, misses = soonest(upcoming), 0
    for step in steps:
        misses += len(step - held)
        for expert in step:
            upcoming[expert].pop()
        held = soonest(held | step)
    return misses


def replay(routes: torch.Tensor, requests: int, share: float) -> dict[str, float]:
    """The share of the needed experts that each policy misses, over the later passages."""
    experts, top_k = int(routes.max()) + 1, routes.shape[-1]
    places, misses, needed = round(share * experts), Counter[str](), 0
    for layer in routes.unbind(2):
        earlier, later = layer.chunk(2)
        steps = decode_steps(later, requests)
        needed += sum(map(len, steps))
        misses.update(
            ours=our_misses(steps, places, experts, top_k),
            least_recent=least_recent_misses(steps, places),
            fixed=fixed_misses(steps, most_used(decode_steps(earlier, 1), places)),
            fixed_in_hindsight=fixed_misses(steps, most_used(steps, places)),
            best=fewest_misses(steps, places),
        )
    return {policy: round(count / needed, 4) for policy, count in misses.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.offload.replay", description=__doc__)
    parser.add_argument("--routes", type=Path, help="a file that keeps the routes for later runs")
    parser.add_argument("--json", type=Path, default=RESULTS / "offload/granite-replay.json")
    args = parser.parse_args()
    routes = torch.load(args.routes) if args.routes and args.routes.exists() else record_routes()
    if args.routes:
        torch.save(routes, args.routes)
    rows = [
        {"requests": requests, "on_card": share, **replay(routes, requests, share)}
        for requests in REQUESTS
        for share in SHARES
    ]
    write_json(args.json, {"model": MODEL, "tokens": PASSAGES // 2 * TOKENS, "miss_rates": rows})
    print(markdown(list(rows[0]), ([f"{value:g}" for value in row.values()] for row in rows)))


if __name__ == "__main__":
    main()
