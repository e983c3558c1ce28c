"""`sglang-laguna build`."""

from typing import Annotated

import typer

from sglang_laguna.cli.options import Revision, check_revision, parse_archs, warn
from sglang_laguna.errors import LagunaError


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint's folder or hub id.")],
    arch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SM", help="As in 90 or 120; repeat for more. Default: the cards that are here."
        ),
    ] = None,
    revision: Revision = None,
) -> None:
    """Compile the kernels that a checkpoint needs into the cache. Needs no GPU and no weights."""
    from sglang_laguna.checkpoint.preview import preview
    from sglang_laguna.ops import jit, rows
    from sglang_laguna.ops.residency import memory

    check_revision(model, revision)
    archs = sorted(set(parse_archs(arch) if arch else _archs_here()))
    for each in archs:
        jit.require_compiler(each)
    with preview(model, revision) as found:
        checkpoint = found.checkpoint()
        warn(*map(found.shown, checkpoint.layout.notes))
        if not found.has_shards and not checkpoint.layout.describes_encodings:
            warn(
                f"{model} has no shards, so this builds what --load-format dummy needs. "
                "The real weights may have other encodings: give their folder or hub id."
            )
    layers = list(map(checkpoint.encodings_in, checkpoint.layers))
    for each in archs:
        linears = jit.linear_targets(each, checkpoint.linear_encodings)
        tables = [jit.lone_target(each, rows.FOLDER)] if checkpoint.packed_tables else []
        offloading = jit.lone_target(each, memory.LIBRARY)
        for target in (*jit.targets_for(each, layers), *linears, *tables, offloading):
            typer.echo(f"Building the kernels for {target}, unless they are cached.", err=True)
            typer.echo(jit.library_for(target))


def _archs_here() -> list[int]:
    import torch

    from sglang_laguna.ops.cuda import card_arch

    if not torch.cuda.is_available():
        raise LagunaError(
            "There is no CUDA GPU here, so give --arch: 80 for an A100, 86 for an RTX 3090, "
            "89 for an RTX 4090, 90 for an H100, 100 for a B200, 120 for an RTX 5090."
        )
    return [card_arch(card) for card in range(torch.cuda.device_count())]
