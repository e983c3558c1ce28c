"""The demo, from an empty folder to a verdict."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from sglang_laguna.backend import FLAG, NAME
from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.check import Reference, ask
from sglang_laguna.testing.network import loopback_only, needs_tcp_store
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.server import start_server
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from sglang_laguna.testing.writers import write_dequantized, write_hybrid

MODEL = RandomLaguna(num_experts=16, top_k=4, head_dim=128)


def run_demo(server_arguments: Sequence[str] = ()) -> None:
    with loopback_only() as is_private:
        if not is_private and (flag := needs_tcp_store(server_arguments)):
            raise LagunaError(
                f"With {flag} the server would listen on every interface. Leave it out, or run "
                "the demo as root, which gives it a network of its own."
            )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory(prefix="sglang-laguna-") as scratch:
        hybrid, dequantized = Path(scratch, "hybrid"), Path(scratch, "dequantized")
        _say(f"Writing a small {MODEL.tier} Laguna. Its weights are random, so it writes nonsense.")
        write_hybrid(MODEL, hybrid)
        write_dequantized(MODEL, dequantized)

        where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
        _say(f"Starting `sglang serve {FLAG}` on {where}. This takes a minute or two.")
        arguments = [*FLAG.split(), *server_arguments]
        log = Path(scratch, "server.log")
        with loopback_only(), start_server(hybrid, device, log, arguments) as server:
            server.wait_for()
            answers = ask(server)
            _say("\n".join(re.findall(rf"{NAME}: tier=.*", server.output())))
        _say("Stopped the server. Comparing with transformers on the dequantized weights.")
        reference = Reference(dequantized)

        _say("\nprompt tokens   new tokens   median log-probability error")
        for answer in answers:
            error = reference.median_error([answer])
            _say(f"{len(answer.prompt):13}   {len(answer.tokens):10}   {error:.4f}")
        pooled = reference.median_error(answers)

    if not pooled < LOGPROB_LIMIT:
        raise LagunaError(
            f"The median log-probability error is {pooled:.4f}, over {LOGPROB_LIMIT}."
        )
    _say(f"\nPASS: the median over all tokens is {pooled:.4f}, under {LOGPROB_LIMIT}.")


def _say(text: str) -> None:
    print(text, flush=True)
