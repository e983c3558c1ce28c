"""Arguments, and their checks, that several commands share."""

from typing import Annotated

import typer

from sglang_laguna.errors import LagunaError

Revision = Annotated[
    str | None, typer.Option(metavar="REV", help="A hub id's branch, tag or commit.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def warn(*warnings: str) -> None:
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)


def check_revision(model: str, revision: str | None, option: str = "--revision") -> None:
    from sglang_laguna.storage.hub import local_folder

    if revision is not None and local_folder(model):
        raise LagunaError(f"{option} is for a hub id, but {model} is a folder.")
