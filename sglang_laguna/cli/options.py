"""Arguments, and their checks, that several commands share."""

import re
from typing import Annotated

import typer

from sglang_laguna.errors import LagunaError

Revision = Annotated[
    str | None, typer.Option(metavar="REV", help="A hub id's branch, tag or commit.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
# "12" is half of 12.0, and not sm_12.
_ARCH = re.compile(r"(?:sm_?|compute_)?([2-9]|1[0-9])\.?([0-9])[af]?")


def warn(*warnings: str) -> None:
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)


def parse_archs(texts: list[str]) -> list[int]:
    archs = []
    for word in re.split(r"[,; ]+", " ".join(texts).lower().strip(",; ")):
        if not (match := _ARCH.fullmatch(word)):
            raise LagunaError(f"--arch is {word!r}, but must be a compute capability, such as 120.")
        archs.append(int(match[1] + match[2]))
    return archs


def check_revision(model: str, revision: str | None, option: str = "--revision") -> None:
    from sglang_laguna.storage.hub import local_folder

    if revision is not None and local_folder(model):
        raise LagunaError(f"{option} is for a hub id, but {model} is a folder.")
