"""`sglang-laguna verify`."""

from collections import Counter
from enum import StrEnum
from typing import Annotated

import typer


class Dtype(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"


def command(
    model: Annotated[str, typer.Argument(metavar="DIR", help="A checkpoint's folder or hub id.")],
    layer: Annotated[
        list[int] | None,
        typer.Option(help="A layer to check; repeat for more. Default: first, middle and last."),
    ] = None,
    device: Annotated[str, typer.Option(help="cuda, cuda:N, or cpu for the files alone.")] = "cuda",
    dtype: Annotated[Dtype, typer.Option(help="The activations' type.")] = Dtype.bfloat16,
    tp_size: Annotated[int, typer.Option(min=1, help="Run one rank's shard of this TP size.")] = 1,
) -> None:
    """Check the files, and the CUDA path against the reference on this GPU."""
    import torch

    from sglang_laguna.errors import LagunaError
    from sglang_laguna.reports.verify import verify

    verdicts: Counter[bool | None] = Counter()
    for check in verify(model, layer or (), device, getattr(torch, dtype.value), tp_size):
        print(check, flush=True)
        verdicts[check.passed] += 1
    print(f"{verdicts[True]} passed, {verdicts[False]} failed, {verdicts[None]} skipped.")
    if verdicts[False]:
        raise typer.Exit(1)
    if not verdicts[True]:
        raise LagunaError("Nothing was compared: that takes a CUDA GPU, checksums or a full base.")
