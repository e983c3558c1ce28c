"""The log-probability check: a server's answers against transformers on the same weights."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.server import Process

NEW_TOKENS = 24
# Some are longer than the demo model's sliding window.
PROMPTS = [random.Random(size).choices(range(10, 250), k=size) for size in (5, 40, 100, 200)]


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


def ask(server: Process, prompts: Sequence[list[int]] = PROMPTS, **fields: Any) -> list[Answer]:
    """Generate greedily from all `prompts`, as one batch."""
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    reply = server.post("/generate", body | fields)
    if not reply.ok:
        raise LagunaError(f"The server answered {reply.status_code}: {reply.text[:300]}")
    answers = []
    for prompt, result in zip(prompts, reply.json(), strict=True):
        steps = result["meta_info"]["output_token_logprobs"]
        logprobs = [torch.nan if step[0] is None else step[0] for step in steps]
        answers.append(Answer(prompt, [step[1] for step in steps], logprobs))
    return answers


def score(server: Process, rows: torch.Tensor) -> torch.Tensor:
    """The log-probability of each token of `rows` but the first, given those before it."""
    body = {"input_ids": rows.tolist(), "return_logprob": True, "logprob_start_len": 0}
    reply = server.post("/generate", body | {"sampling_params": {"max_new_tokens": 1}})
    if not reply.ok:
        raise LagunaError(f"The server answered {reply.status_code}: {reply.text[:300]}")
    steps = (result["meta_info"]["input_token_logprobs"][1:] for result in reply.json())
    return torch.tensor([[torch.nan if s[0] is None else s[0] for s in row] for row in steps])


class Reference:
    """transformers' own model, in float32 on the CPU."""

    def __init__(self, dequantized: Path | torch.nn.Module) -> None:
        self.model: Any = dequantized
        if not isinstance(dequantized, Path):
            return
        disable_progress_bar()
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            dequantized, dtype=torch.float32, output_loading_info=True
        )
        self.model, report = loaded
        if any(report.values()):
            raise LagunaError(f"transformers did not load all of {dequantized}: {report}")

    def errors(self, answer: Answer) -> torch.Tensor:
        """The absolute error of each generated token's log-probability."""
        expected = self._logprobs(answer)[range(NEW_TOKENS), answer.tokens]
        return (expected - torch.tensor(answer.logprobs)).abs()

    def regrets(self, answer: Answer) -> torch.Tensor:
        """How far each generated token's log-probability lies below the likeliest one's."""
        steps = self._logprobs(answer)
        return steps.amax(-1) - steps[range(NEW_TOKENS), answer.tokens]

    @torch.no_grad()
    def _logprobs(self, answer: Answer) -> torch.Tensor:
        logits = self.model(torch.tensor([answer.prompt + answer.tokens])).logits[0]
        return logits[len(answer.prompt) - 1 : -1].log_softmax(-1)

    def median_error(self, answers: Sequence[Answer]) -> float:
        """Pooled over all the tokens. It is NaN if any is."""
        return float(torch.cat([self.errors(answer) for answer in answers]).median())
