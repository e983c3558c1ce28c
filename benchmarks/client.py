"""Measuring a running server, with SGLang's own benchmark client."""

from __future__ import annotations

import base64
import json
import random
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.server import Process


@dataclass(frozen=True)
class Workload:
    concurrency: tuple[int, ...] = (1, 16, 64)
    prompt_tokens: int = 32  # short, so that the rate is decoding's
    output_tokens: int = 256
    rounds: int = 2
    turns: int = 5
    long_prompt_tokens: int = 4096
    long_prompts: int = 8


def load_client() -> Callable[[], None]:
    """Its first import takes longer than any of its runs, so it runs in this process."""
    from sglang.benchmark.serving import cli_main

    return cli_main


def decode_figures(server: Process, workload: Workload, concurrency: int) -> dict[str, Any]:
    # Streaming thousands of tokens a second would measure the Python HTTP stack instead.
    return _run_client(
        server,
        requests=max(concurrency, 2) * workload.rounds,
        concurrency=concurrency,
        lengths=(workload.prompt_tokens, workload.output_tokens),
        extra=["--disable-stream"],
    )


def prefill_figures(server: Process, workload: Workload) -> dict[str, Any]:
    lengths = (workload.long_prompt_tokens, 1)
    return _run_client(server, workload.long_prompts, concurrency=1, lengths=lengths, extra=[])


def distinct_experts(
    server: Process, model: RandomLaguna, workload: Workload, concurrency: int
) -> float:
    """Ask for the routes of one batch like the client's. This also warms that batch size up."""
    starts = random.Random(concurrency).sample(range(model.vocab), concurrency)
    prompts = [[(s + i) % model.vocab for i in range(workload.prompt_tokens)] for s in starts]
    sampling = {"temperature": 0, "max_new_tokens": workload.output_tokens, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling, "return_routed_experts": True}
    reply = server.post("/generate", body)
    if not reply.ok:
        raise LagunaError(f"The server answered {reply.status_code}: {reply.text[:200]}")
    encoded = [answer["meta_info"]["routed_experts"] for answer in reply.json()]
    routes = np.stack([np.frombuffer(base64.b64decode(text), np.int32) for text in encoded])
    routes = routes.reshape(concurrency, -1, model.spec.num_layers, model.top_k)
    return mean_distinct(routes[:, workload.prompt_tokens :, list(model.spec.sparse_layers)])


def mean_distinct(routes: np.ndarray[Any, Any]) -> float:
    """Over the steps and layers of `[requests, steps, layers, top_k]`, the experts in use."""
    by_step = np.sort(routes.transpose(1, 2, 0, 3).reshape(*routes.shape[1:3], -1))
    return float(1 + (np.diff(by_step) != 0).sum(-1).mean())


def _run_client(
    server: Process, requests: int, concurrency: int, lengths: tuple[int, int], extra: list[str]
) -> dict[str, Any]:
    client = load_client()
    report: Path = server.log.with_suffix(".client.jsonl")
    report.unlink(missing_ok=True)
    arguments = {
        "--backend": "sglang",
        "--base-url": server.url,
        "--dataset-name": "random-ids",
        "--random-input-len": lengths[0],
        "--random-output-len": lengths[1],
        "--random-range-ratio": 1,
        "--num-prompts": requests,
        "--max-concurrency": concurrency,
        "--output-file": report,
    }
    argv = [str(word) for pair in arguments.items() for word in pair]
    argv += ["--tokenize-prompt", "--disable-tqdm", *extra]
    with (
        server.log.with_suffix(".client.log").open("a") as log,
        redirect_stdout(log),
        patch.object(sys, "argv", ["sglang.benchmark.serving", *argv]),
    ):
        client()
    figures: dict[str, Any] = json.loads(report.read_text())
    if figures["total_output_tokens"] != requests * lengths[1]:
        raise LagunaError(
            f"{figures['completed']} of {requests} requests completed, with "
            f"{figures['total_output_tokens']} of {requests * lengths[1]} output tokens."
        )
    return figures
