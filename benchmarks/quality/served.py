"""Serve a whole conversion with SGLang, and hold its log-probabilities against transformers'.

    python -m benchmarks.quality.served FOLDER --json FILE [-- SERVER ARGUMENTS]

The reference is transformers' model on the decoded weights, in fp32, as in `eval`. Two controls
show that the comparison can fail. The server is also asked some plain questions. It needs no
network, and neither the source nor a corpus.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch

from sglang_laguna.backend import FLAG, NAME
from sglang_laguna.bench.versions import versions
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert.data.tokens import load_tokenizer
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.sources.routed import RoutedExperts
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.predictions import HybridSource, hybrid_experts
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.network import loopback_only
from sglang_laguna.testing.server import Process, start_server

LIMIT = 0.05
# Each with what a right answer holds.
QUESTIONS = {
    "What is the capital of France?": "Paris",
    "What is 12 times 12?": "144",
    "Which planet is the largest in the solar system?": "Jupiter",
    "Who wrote Romeo and Juliet?": "Shakespeare",
}
# Pages of Python's manual, which every Python has, and how many tokens of each are a prompt.
PROMPTS = {"assignment": 8, "calls": 40, "naming": 200, "specialnames": 900}
NEW_TOKENS = 32
_ARGUMENTS = f"{FLAG} --skip-tokenizer-init --skip-server-warmup --disable-radix-cache"
_ARGUMENTS += " --decode-log-interval 8"


class Reply(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: torch.Tensor  # of each token of both but the first


class _ShiftedLinears(HybridSource):
    """Each output of a packed linear layer is in its neighbour's place."""

    def read_dense(self, name: str, device: torch.device) -> torch.Tensor:
        weight = super().read_dense(name, device)
        is_packed = name.removesuffix(".weight") in self.checkpoint.layout.dense
        return weight.roll(1, 0) if is_packed else weight


def continue_texts(server: Process, prompts: list[list[int]], count: int) -> list[Reply]:
    """One at a time, and then as a batch. Sampled, since a likeliest token hides most errors."""
    sampling = {"temperature": 1, "max_new_tokens": count, "ignore_eos": True}
    replies = []
    for batch in (*([prompt] for prompt in prompts), prompts):
        results = _generate(server, batch, sampling, return_logprob=True, logprob_start_len=0)
        for prompt, result in zip(batch, results, strict=True):
            found = result["meta_info"]
            new = found["output_token_logprobs"]
            # The server sends a value that is not finite as null.
            steps = (step[0] for step in found["input_token_logprobs"][1:] + new)
            logprobs = torch.tensor([torch.nan if it is None else it for it in steps])
            replies.append(Reply(prompt, [step[1] for step in new], logprobs))
    return replies


def ask_questions(server: Process, tokenizer: Any, count: int) -> dict[str, str]:
    def prompt(question: str) -> list[int]:
        chat = [{"role": "user", "content": question}]
        if tokenizer.chat_template:
            question = tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True
            )
        return tokenizer(question, add_special_tokens=not tokenizer.chat_template)["input_ids"]

    sampling = {"temperature": 0, "max_new_tokens": count}
    results = _generate(server, list(map(prompt, QUESTIONS)), sampling)
    texts = (tokenizer.decode(it["output_ids"], skip_special_tokens=True) for it in results)
    return dict(zip(QUESTIONS, texts, strict=True))


def median_errors(replies: list[Reply], source: HybridSource, shift: int = 0) -> dict[str, float]:
    """With `shift`, each route of the reference goes to another expert."""
    rows = [torch.tensor(reply.prompt + reply.tokens) for reply in replies]
    model = StreamedModel(source, rows, compute_device())
    hidden = model.embed()
    for index in range(source.spec.num_layers):
        if (experts := hybrid_experts(source, index, model.device)) is not None and shift:
            listed = list(experts.experts)
            experts = RoutedExperts(listed[shift:] + listed[:shift])
        model.advance(hidden, index, experts)
    errors: dict[str, list[torch.Tensor]] = {"prefill": [], "decode": []}
    for reply, row, states in zip(replies, rows, hidden, strict=True):
        expected = model.logits(states[:-1]).log_softmax(-1).cpu()[range(len(row) - 1), row[1:]]
        error = (expected - reply.logprobs).abs()
        # The first new token comes from the prefill.
        errors["prefill"].append(error[: len(reply.prompt)])
        errors["decode"].append(error[len(reply.prompt) :])
    return {phase: round(float(torch.cat(it).median()), 4) for phase, it in errors.items()}


def measure(folder: Path, log: Path, count: int, arguments: Sequence[str] = ()) -> dict[str, Any]:
    checkpoint, tokenizer = open_checkpoint(folder), load_tokenizer(folder)
    device = compute_device().type
    longest = checkpoint.spec.text_config["max_position_embeddings"] // 2
    prompts = [
        tokenizer(topics[page], verbose=False)["input_ids"][: min(length, longest)]
        for page, length in PROMPTS.items()
    ]
    arguments = [*_ARGUMENTS.split(), *arguments]
    with loopback_only(), start_server(folder, device, log, arguments) as server:
        server.wait_for()
        replies = continue_texts(server, prompts, count)
        answers = ask_questions(server, tokenizer, count)
    lines, source = server.output().splitlines(), HybridSource(checkpoint)
    controls = {"experts": median_errors(replies, source, shift=1)}
    if checkpoint.layout.dense:
        controls["linears"] = median_errors(replies, _ShiftedLinears(checkpoint))
    return {
        "card": torch.cuda.get_device_name() if device == "cuda" else device,
        "versions": versions(),
        "model": folder.name,
        "log_lines": [line.partition("] ")[2] for line in lines if f"{NAME}: " in line],
        "decode_graphs": any("Decode" in line and "graph: True" in line for line in lines),
        "limit": LIMIT,
        "median_errors": median_errors(replies, source),
        "control_errors": controls,
        "answers": answers,
    }


def faults(report: dict[str, Any]) -> list[str]:
    errors, controls = report["median_errors"], report["control_errors"]
    found = [f"{phase} is over the limit" for phase, it in errors.items() if not it <= LIMIT]
    for name, control in controls.items():
        if not all(error > LIMIT for error in control.values()):
            found.append(f"the control of the {name} does not fail")
    if report["card"] != "cpu" and not report["decode_graphs"]:
        found.append("no CUDA graph ran")
    wrong = (
        question for question, text in report["answers"].items() if QUESTIONS[question] not in text
    )
    return found + [f"a wrong answer to: {question}" for question in wrong]


def _generate(
    server: Process, prompts: list[list[int]], sampling: dict[str, Any], **fields: Any
) -> list[dict[str, Any]]:
    reply = server.post("/generate", {"input_ids": prompts, "sampling_params": sampling} | fields)
    if not reply.ok:
        raise LagunaError(f"The server answered {reply.status_code}: {reply.text[:300]}")
    return reply.json()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument(
        "--log", type=Path, default=Path(tempfile.gettempdir(), "laguna-served.log")
    )
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    parser.add_argument("server_arguments", nargs="*")
    args = parser.parse_intermixed_args()
    report = measure(args.folder, args.log, args.new_tokens, args.server_arguments)
    report["faults"] = faults(report)
    write_json(args.json, report)
    print(json.dumps(report, indent=1))
    return int(bool(report["faults"]))


if __name__ == "__main__":
    sys.exit(main())
