"""`sglang-laguna eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sglang_laguna.cli.options import AsJson, Revision, check_revision, warn


def command(
    models: Annotated[
        list[str],
        typer.Argument(metavar="DIR...", help="The checkpoints. Each is set beside the first."),
    ],
    reference: Annotated[
        str, typer.Option(metavar="SRC", help="The folder or hub id to compare them with.")
    ],
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Held-out text (default: the chats and the prose that convert leaves out).",
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many tokens to use.")] = 16384,
    card: Annotated[
        bool,
        typer.Option(help="Write a result on the default text into the card that convert wrote."),
    ] = True,
    as_json: AsJson = False,
    revision: Revision = None,
    reference_revision: Revision = None,
) -> None:
    """Measure KL divergence, top-1 agreement and perplexity against a reference model."""
    from sglang_laguna.convert.outputs.card import record_quality
    from sglang_laguna.errors import LagunaError
    from sglang_laguna.ops.settings import wants_int8
    from sglang_laguna.reports.evaluate import evaluate_all, table
    from sglang_laguna.storage.hub import local_folder

    for model in models:
        check_revision(model, revision)
    check_revision(reference, reference_revision, "--reference-revision")
    results = evaluate_all(models, reference, text, tokens, revision, reference_revision)
    for model, result in zip(models, results, strict=True):
        if result.on_calibration_text:
            warn(f"{model} was calibrated on this text, which flatters it.")
        if as_json:
            typer.echo(json.dumps({"model": model} | asdict(result)))
        else:
            typer.echo(f"{model}\n{_aligned(table(result))}")
        is_for_card = card and result.is_against_its_source and not (text or wants_int8())
        folder = local_folder(model) if is_for_card else None
        try:
            if folder and (written := record_quality(folder, table(result, paired=False))):
                typer.echo(f"The result is now in {written}.", err=True)
        except LagunaError as error:
            warn(f"the card is unchanged: {error}")


def _aligned(lines: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "".join(
        "  ".join(["", name.ljust(first), *map(str.rjust, figures, widths)]) + "\n"
        for name, *figures in lines
    )
