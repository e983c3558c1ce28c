"""`sglang-laguna fit`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from sglang_laguna.cli.options import AsJson, Revision, check_revision
from sglang_laguna.errors import LagunaError

_MOST_GIB, _MOST_RANKS = 4096, 4096


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder or a hub id, converted or not.")
    ],
    gpu_gib: Annotated[
        float | None,
        typer.Option(metavar="GIB", help="One card's memory. Default: the cards that are here."),
    ] = None,
    tp_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MOST_RANKS,
            metavar="N",
            help="The number of cards. Default: 1, or those here.",
        ),
    ] = None,
    ep_size: Annotated[
        int, typer.Option(min=1, max=_MOST_RANKS, metavar="N", help="As for the server.")
    ] = 1,
    context: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="The KV tokens that must be left. Default: any, or 32768 when choosing --bpw.",
        ),
    ] = None,
    mem_fraction_static: Annotated[
        float | None, typer.Option(metavar="F", help="As for the server. Default: SGLang's own.")
    ] = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a model fits some cards, and how many KV tokens are left. Reads no weights."""
    if gpu_gib is not None and not 0 < gpu_gib <= _MOST_GIB:
        raise LagunaError(f"--gpu-gib is {gpu_gib:g}, but must be one card's GiB, such as 32.")
    if mem_fraction_static is not None and not 0 < mem_fraction_static <= 1:
        raise LagunaError(f"--mem-fraction-static is {mem_fraction_static:g}, but must be 0 to 1.")
    from sglang_laguna.fit.render import refusal, render
    from sglang_laguna.fit.report import fit

    check_revision(model, revision)
    result = fit(model, revision, gpu_gib, tp_size, ep_size, context, mem_fraction_static)
    typer.echo(json.dumps(asdict(result)) if as_json else render(result))
    if not result.fits:
        raise LagunaError(refusal(result))
