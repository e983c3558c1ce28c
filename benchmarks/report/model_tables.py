"""The figures of packed linears and of the whole model, as Markdown tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from benchmarks.layer.results import ratio
from benchmarks.model_bars import COMPARED, LAYER_LINEARS, linear_us, served, served_over
from benchmarks.report.tables import markdown, number, version_list
from sglang_laguna.units import GIB

_KERNELS_SHOWN, _NAME_WIDTH = 24, 90


def linear_tables(data: dict[str, Any]) -> str:
    groups: dict[tuple[Sequence[str], int], None] = {}
    for row in data["rows"]:
        groups[LAYER_LINEARS if row["name"] in LAYER_LINEARS else (row["name"],), row["bits"]] = (
            None
        )
    tables = (_linear_table(data, names, bits) for names, bits in groups)
    return "\n".join([f"{data['card']}, microseconds.\n", *tables])


def serve_table(data: dict[str, Any]) -> str:
    servers, workload = data["servers"], data["workload"]
    pairs = [pair for pair in COMPARED if set(pair) <= set(servers)]

    def line(title: str, *keys: str, digits: int = 0, unit: int = 1) -> list[str]:
        figures = (number(ratio(served(data, name, *keys), unit), digits) for name in servers)
        return [title, *figures, *(number(served_over(data, *it, *keys), 2) for it in pairs)]

    lines = [
        *(
            line(f"Tokens a second, {count} at a time", "tokens_per_second", str(count))
            for count in workload["requests"]
        ),
        line(f"First token after {workload['long_prompt_tokens']}, ms", "first_token_ms"),
        line("The pack, GiB", "pack_bytes", digits=2, unit=GIB),
        line("Weights on the card, GiB", "weight_bytes", digits=2, unit=GIB),
        line("All on the card, GiB", "card_bytes", digits=2, unit=GIB),
        line(f"Distinct experts, {workload['routed_requests']} at a time", "distinct_experts"),
    ]
    runs = {f"Commit {it['commit']}; {version_list(it['versions'])}.\n" for it in servers.values()}
    blocks = [
        f"{data['card']}, {data['layers']} layers of Laguna-S with random weights.\n",
        *sorted(runs),
        markdown(["", *servers, *map(" / ".join, pairs)], lines),
    ]
    for name, figures in servers.items():
        if "failure" in figures:
            blocks.append(f"{name} failed. {figures['failure']}\n")
        if "kernels" in figures:
            blocks.append(_kernel_table(name, figures["kernels"]))
    return "\n".join(blocks)


def _linear_table(data: dict[str, Any], names: Sequence[str], bits: int) -> str:
    rows = [row for row in data["rows"] if row["name"] in names and row["bits"] == bits]
    counts = sorted({row["tokens"] for row in rows})
    us = {
        runner: [linear_us(data, names, bits, tokens, runner) for tokens in counts]
        for runner in dict.fromkeys(runner for row in rows for runner in row["us"])
    }
    lines = [[runner, *(number(time, 1) for time in times)] for runner, times in us.items()]
    for runner, peer in (("ours", "bf16"), ("ours", "exllamav3"), ("portable_100kb", "ours")):
        if runner in us and peer in us:
            ratios = map(ratio, us[runner], us[peer])
            lines.append([f"{runner} / {peer}", *(number(each, 2) for each in ratios)])
    return f"**{' + '.join(names)}, {bits} bits**\n\n" + markdown(
        ["Rows", *map(str, counts)], lines
    )


def _kernel_table(server: str, kernels: list[dict[str, Any]]) -> str:
    total = {key: sum(kernel[key] for kernel in kernels) for key in ("calls", "us")}
    lines = (
        [kernel["name"][:_NAME_WIDTH], number(kernel["calls"], 0), number(kernel["us"], 0)]
        for kernel in (*kernels[:_KERNELS_SHOWN], {"name": "All kernels", **total})
    )
    return markdown([f"{server}: a step of one request", "Calls", "Microseconds"], lines)
