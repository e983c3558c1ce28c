"""`sglang-laguna inspect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer


def command(
    model: Annotated[str, typer.Argument(metavar="DIR", help="A checkpoint's folder or hub id.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw tiers and saliency (.png, .svg).")
    ] = None,
) -> None:
    """Check a checkpoint as the server would, and describe it. Needs no GPU."""
    from sglang_laguna.checkpoint.hybrid import open_checkpoint
    from sglang_laguna.reports.plot import plot_summary
    from sglang_laguna.reports.render import render
    from sglang_laguna.reports.summary import summarize

    summary = summarize(open_checkpoint(model))
    print(json.dumps(asdict(summary)) if as_json else render(summary))
    if plot is not None:
        plot_summary(summary, plot.expanduser())
