"""`sglang-laguna eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sglang_laguna.cli.options import AsJson, Revision, check_revision, warn


def command(
    model: Annotated[str, typer.Argument(metavar="DIR", help="The checkpoint to judge.")],
    reference: Annotated[
        str, typer.Option(metavar="SRC", help="The folder or hub id to compare it with.")
    ],
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Held-out text (default: the part of exllamav3's corpus that convert leaves out).",
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many tokens to use.")] = 16384,
    as_json: AsJson = False,
    revision: Revision = None,
    reference_revision: Revision = None,
) -> None:
    """Measure KL divergence, top-1 agreement and perplexity against a reference model."""
    from sglang_laguna.reports.evaluate import evaluate

    check_revision(model, revision)
    check_revision(reference, reference_revision, "--reference-revision")
    result = evaluate(model, reference, text, tokens, revision, reference_revision)
    if result.on_calibration_text:
        warn("the model was calibrated on this text, which flatters it.")
    if as_json:
        typer.echo(json.dumps(asdict(result)))
        return
    typer.echo(f"Predicted tokens  {result.tokens}")
    error = result.kl_standard_error
    spread = "" if error is None else f" (standard error {error:.5f})"
    typer.echo(f"KL divergence     {result.kl_divergence:.5f}{spread}")
    typer.echo(f"Top-1 agreement   {result.top1_agreement:.2%}")
    typer.echo(
        f"Perplexity        {result.perplexity:.3f} (reference {result.reference_perplexity:.3f})"
    )
