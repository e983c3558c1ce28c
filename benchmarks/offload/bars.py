"""The targets for a model that is served within a part of the card."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from benchmarks.bars import Verdict
from benchmarks.layer.cases import SERVED_LAYERS


def offload_verdicts(data: dict[str, Any]) -> list[Verdict]:
    servers = data["servers"]

    def step_ms(server: str, requests: int) -> float:
        return 1e3 * requests / float(servers[server]["tokens_per_second"][str(requests)])

    def link_ms(count: float) -> float:
        return count / float(servers["offloaded"]["link_gb_s"]) / 1e6

    def decode(requests: int) -> float:
        missed = servers["offloaded"]["missed_bytes_a_step"][str(requests)]
        return step_ms("offloaded", requests) / (step_ms("resident", requests) + link_ms(missed))

    def first_token() -> float:
        ours, resident = servers["offloaded"], servers["resident"]["first_token_ms"]
        return float(ours["first_token_ms"] / max(resident, link_ms(ours["offloaded_bytes"])))

    def bar(
        title: str, figures: dict[str, Callable[[], float]], limit: float, goal: float | None = None
    ) -> Verdict:
        values: dict[str, float | None] = dict.fromkeys(figures)
        for place, figure in figures.items() if data["layers"] == SERVED_LAYERS else ():
            with suppress(KeyError):
                values[place] = figure()
        return Verdict(title, values, limit, goal)

    steps = {"1 request": lambda: decode(1), "4 requests": lambda: decode(4)}
    peer = {"1 request": lambda: step_ms("offloaded", 1) / step_ms("exllamav3", 1)}
    memory = {
        "offloaded": lambda: servers["offloaded"]["card_bytes"] / data["limit_bytes"],
        "exllamav3": lambda: servers["exllamav3"]["card_bytes"] / data["limit_bytes"],
    }
    return [
        bar("A decode step, over the resident one plus its misses on the link", steps, 1.15, 0.85),
        bar("Time a token, offloaded over exllamav3", peer, 1.0, 0.6),
        bar("First token, over the resident time or the link's", {"4096": first_token}, 1.25, 1.05),
        bar("Memory on the card, over the limit", memory, 1.0),
    ]
