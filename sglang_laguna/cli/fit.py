"""`sglang-laguna fit`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from sglang_laguna.cli.options import AsJson, Revision, check_revision, parse_archs
from sglang_laguna.convert.options import COPIED
from sglang_laguna.errors import LagunaError

_MOST_GIB, _MOST_RANKS = 4096, 4096


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder or a hub id, converted or not.")
    ],
    flags: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- FLAGS]", help="The server's flags, or its whole launch line."),
    ] = None,
    gpu_gib: Annotated[
        float | None,
        typer.Option(metavar="GIB", help="One card's memory. Default: the cards that are here."),
    ] = None,
    arch: Annotated[
        str | None,
        typer.Option(
            metavar="SM", help="With --gpu-gib: the kind of card, as in 120. Default: 90."
        ),
    ] = None,
    unified_memory: Annotated[
        bool,
        typer.Option(
            "--unified-memory",
            help="With --gpu-gib: it is the host's memory too, as on a DGX Spark.",
        ),
    ] = False,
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
        int | None, typer.Option(min=1, max=_MOST_RANKS, metavar="N", help="As for the server.")
    ] = None,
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
    cpu_offload_gb: Annotated[
        int | None, typer.Option(min=0, max=_MOST_GIB, metavar="N", help="As for the server.")
    ] = None,
    linear_bits: Annotated[
        int | None, typer.Option(metavar="BITS", help="As for `convert`, and with its default.")
    ] = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a model fits some cards, and how many KV tokens are left. Reads no weights."""
    if gpu_gib is not None and not 0 < gpu_gib <= _MOST_GIB:
        raise LagunaError(f"--gpu-gib is {gpu_gib:g}, but must be one card's GiB, such as 32.")
    if gpu_gib is None and (arch or unified_memory):
        raise LagunaError(
            "--arch and --unified-memory describe the card of --gpu-gib; give that too."
        )
    if linear_bits not in (None, *range(1, 9), COPIED):
        raise LagunaError(f"--linear-bits is {linear_bits}, but must be 1 to 8, or {COPIED}.")
    from sglang_laguna.fit.cards import described_card
    from sglang_laguna.fit.render import refusal, render
    from sglang_laguna.fit.report import Question, fit

    check_revision(model, revision)
    sm = parse_archs([arch])[0] if arch else None
    card = described_card(gpu_gib, sm, unified_memory) if gpu_gib else None
    sizes = tp_size, ep_size, mem_fraction_static, context, linear_bits, cpu_offload_gb
    result = fit(Question(model, revision, card, *sizes, flags or ()))
    typer.echo(json.dumps(asdict(result)) if as_json else render(result))
    if not result.fits:
        raise LagunaError(refusal(result))
