"""`sglang-laguna bench`."""

import json
from dataclasses import asdict
from itertools import chain
from typing import Annotated

import typer

from sglang_laguna.cli.options import AsJson, Revision, check_revision
from sglang_laguna.errors import LagunaError


def command(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A checkpoint whose sizes and encodings to take. Default: Laguna-S at 3 bits.",
        ),
    ] = None,
    tp_size: Annotated[int, typer.Option(min=1, help="Run one rank's share of this TP size.")] = 1,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Check and time random experts and linears on this GPU, and print a block for a bug report."""
    import torch

    from sglang_laguna.bench import gpu, layer, linear, report
    from sglang_laguna.checkpoint.preview import preview

    def say(line: str) -> None:
        """At once, so that the lines before a crash are there to paste."""
        if not as_json:
            print(line, flush=True)

    if model is None and revision is not None:
        raise LagunaError("--revision is for a hub id, but no MODEL was given.")
    card, checkpoint = gpu.Gpu(), None
    if model is not None:
        check_revision(model, revision)
        with preview(model, revision) as found:
            checkpoint = found.checkpoint()
    typer.echo("A first run compiles the kernels, which takes a minute or two.", err=True)
    timings = []
    try:
        facts = report.describe_machine(card)
        card.release()
        if checkpoint:
            subject = layer.subject_like(checkpoint, tp_size, card.device)
        else:
            subject = layer.usual_subject(tp_size, card.device)
        facts["layer"] = str(subject)
        encodings, hidden = linear.linear_encodings(checkpoint), subject.weights.hidden
        if encodings:
            facts["linear"] = (
                f"{hidden} x {hidden} in each of {'+'.join(sorted(map(str, encodings)))}"
            )
        say("\n".join(["```", *(f"{name.title():10}{fact}" for name, fact in facts.items())]))
        say(f"\n{report.HEADER}")
        tables = [layer.measure(subject, card, layer.TOKENS)]
        if encodings:
            weights = linear.linear_with(encodings, hidden, card.device)
            tables.append(linear.measure(weights, card, layer.TOKENS))
        for timing in chain(*tables):
            timings.append(timing)
            say(report.timing_line(timing))
    except torch.OutOfMemoryError:
        raise LagunaError(
            "The GPU's memory ran out: free it, or take a part of the layer with --tp-size."
        ) from None
    passed = all(timing.failure is None for timing in timings)
    say(f"\n{report.verdict(passed)}\n```")
    if as_json:
        print(json.dumps({**facts, "timings": list(map(asdict, timings)), "passed": passed}))
    if not passed:
        raise typer.Exit(1)
