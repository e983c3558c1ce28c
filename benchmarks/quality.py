"""What a conversion costs a whole model."""

from __future__ import annotations

import tempfile
from pathlib import Path

from benchmarks.provenance import versions, write_json

QUESTIONS = (
    "What is the capital of France?",
    "What is 12 times 12?",
    "Translate into German: The weather is nice today.",
)
ANSWER_TOKENS = 20


def ask(model: Path, report: Path) -> None:
    """Serve `model` with real SGLang on the CPU, and save its greedy answers."""
    from sglang_laguna.backend import FLAG
    from sglang_laguna.testing.network import loopback_only
    from sglang_laguna.testing.server import start_server

    answers, arguments = {}, [*FLAG.split(), "--skip-server-warmup"]
    with (
        tempfile.TemporaryDirectory() as folder,
        loopback_only(),
        start_server(model, "cpu", Path(folder, "server.log"), arguments) as server,
    ):
        server.wait_for()
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            body = {"messages": messages, "temperature": 0, "max_tokens": ANSWER_TOKENS}
            reply = server.post("/v1/chat/completions", body)
            reply.raise_for_status()
            answers[question] = reply.json()["choices"][0]["message"]["content"]
            print(question, repr(answers[question]), flush=True)
    write_json(report, {"versions": versions(), "max_tokens": ANSWER_TOKENS, "answers": answers})
