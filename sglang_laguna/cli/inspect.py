"""`sglang-laguna inspect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sglang_laguna.cli.options import AsJson, Revision, check_revision, warn


def command(
    model: Annotated[str, typer.Argument(metavar="DIR", help="A checkpoint's folder or hub id.")],
    as_json: AsJson = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw tiers and saliency (.png, .svg).")
    ] = None,
    revision: Revision = None,
) -> None:
    """Check a checkpoint as the server would, and describe it. Of a hub id, only headers."""
    from sglang_laguna.checkpoint.hybrid import open_checkpoint
    from sglang_laguna.checkpoint.preview import preview
    from sglang_laguna.reports.plot import plot_summary
    from sglang_laguna.reports.render import render
    from sglang_laguna.reports.summary import summarize

    check_revision(model, revision)
    with preview(model, revision) as found:
        on_hub = found.snapshot is not None
        checkpoint = found.checkpoint(needs_shards=True) if on_hub else open_checkpoint(model)
        warn(*map(found.shown, checkpoint.layout.notes))
        summary = summarize(checkpoint, headers_only=on_hub)
    print(found.shown(json.dumps(asdict(summary)) if as_json else render(summary)))
    if plot is not None:
        plot_summary(summary, plot.expanduser())
