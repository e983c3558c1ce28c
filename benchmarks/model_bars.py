"""The targets for packed linears and for the whole model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from benchmarks.bars import Verdict
from benchmarks.layer.cases import ALL_TOKENS, SERVED_LAYERS
from benchmarks.layer.results import ratio

LAYER_LINEARS = ("qkv", "o", "shared_gate_up", "shared_down")
_HEAD = ("head",)
# The linears that are summed, their bits, and the first and last row count. Then the limit and the
# goal over bf16, and the limit over exllamav3.
_LINEAR_BARS = (
    (LAYER_LINEARS, 4, 1, 4, 0.8, 0.55, 0.7),
    (LAYER_LINEARS, 4, 8, 32, 1.0, 0.7, 0.6),
    (LAYER_LINEARS, 4, 64, 512, 1.4, 1.0, 0.7),
    (LAYER_LINEARS, 4, 1024, 8192, 1.25, 1.05, 0.9),
    (LAYER_LINEARS, 6, 1, 4, 0.9, 0.65, 0.8),
    (_HEAD, 6, 1, 16, 0.6, 0.4, 0.6),
)
# Our server, the one that it is compared with, the requests, the limit and the goal.
_RATE_BARS = (
    ("packed", "decoded", 1, 1.08, 1.25),
    ("packed", "decoded", 16, 1.0, 1.1),
    ("packed", "exllamav3", 1, 1.2, 1.5),
    ("packed", "nvfp4", 16, 1.0, None),
    ("packed", "nvfp4", 64, 1.0, None),
    ("paired", "nvfp4", 1, 1.15, 1.4),
    ("paired", "nvfp4", 16, 1.2, 1.5),
    ("paired", "nvfp4", 64, 1.2, 1.5),
)
COMPARED = tuple(dict.fromkeys(bar[:2] for bar in _RATE_BARS))


def linear_us(
    data: dict[str, Any], names: Sequence[str], bits: int, tokens: int, runner: str
) -> float | None:
    """The sum over `names`, if all of them were timed."""
    rows = (row for row in data["rows"] if (row["bits"], row["tokens"]) == (bits, tokens))
    us = {row["name"]: row["us"].get(runner) for row in rows}
    return sum(us[name] for name in names) if all(map(us.get, names)) else None


def linear_verdicts(data: dict[str, Any]) -> list[Verdict]:
    def bar(
        case: Sequence[Any], runner: str, peer: str, limit: float, goal: float | None = None
    ) -> Verdict:
        names, bits, first, last = case
        values = {
            f"{tokens} rows": ratio(
                *(linear_us(data, names, bits, tokens, each) for each in (runner, peer))
            )
            for tokens in ALL_TOKENS
            if first <= tokens <= last
        }
        what = "The head" if names == _HEAD else "Four linears"
        title = f"{what} at {bits} bits, {first} to {last} rows, {runner} over {peer}"
        return Verdict(title, values, limit, goal, averaged=True)

    verdicts = []
    for *case, over_bf16, goal, over_exllama in _LINEAR_BARS:
        verdicts += [
            bar(case, "ours", "bf16", over_bf16, goal),
            bar(case, "ours", "exllamav3", over_exllama),
        ]
    return [*verdicts, bar((LAYER_LINEARS, 4, 1, 64), "portable_100kb", "ours", 1.4)]


def served(data: dict[str, Any], server: str, *keys: str) -> float | None:
    """A server's figure, such as that under "tokens_per_second" and "16"."""
    found = data["servers"].get(server)
    for key in keys:
        found = (found or {}).get(key)
    return found


def served_over(data: dict[str, Any], server: str, peer: str, *keys: str) -> float | None:
    """Hosts differ by more than these servers do, so both must have run on the same card."""
    if served(data, server, "card_id") != served(data, peer, "card_id"):
        return None
    return ratio(served(data, server, *keys), served(data, peer, *keys))


def serve_verdicts(data: dict[str, Any]) -> list[Verdict]:
    def bar(title: str, value: float | None, limit: float, **how: Any) -> Verdict:
        value = value if data["layers"] == SERVED_LAYERS else None
        return Verdict(title, {f"{SERVED_LAYERS} layers": value}, limit, **how)

    rates = [
        bar(
            f"Tokens a second, {requests} at a time, {server} over {peer}",
            served_over(data, server, peer, "tokens_per_second", str(requests)),
            limit,
            goal=goal,
            at_least=True,
        )
        for server, peer, requests, limit, goal in _RATE_BARS
    ]
    first_token = served_over(data, "packed", "decoded", "first_token_ms")
    weights = ratio(served(data, "packed", "weight_bytes"), served(data, "packed", "pack_bytes"))

    def evenness(server: str) -> Verdict:
        experts = served_over(data, server, "nvfp4", "distinct_experts")
        title = f"Distinct experts a step, {server} and nvfp4, more over fewer"
        return bar(title, experts and max(experts, 1 / experts), 1.03)

    return [
        *rates,
        bar("First token, packed over decoded", first_token, 1.12, goal=1.0),
        bar("Weights on the card over the pack's bytes, packed", weights, 1.02, goal=1.0),
        *map(evenness, ("packed", "paired")),
    ]
