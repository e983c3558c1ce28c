"""`sglang-laguna verify`."""

import json
from collections import Counter
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from sglang_laguna.cli.options import AsJson, Revision, check_revision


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
    as_json: AsJson = False,
    revision: Revision = None,
) -> None:
    """Check the files, and the CUDA path against the reference on this GPU."""
    import torch

    from sglang_laguna.errors import LagunaError
    from sglang_laguna.reports.verify import verify

    check_revision(model, revision)
    checks = []
    for check in verify(model, layer or (), device, getattr(torch, dtype.value), tp_size, revision):
        checks.append(check)
        if not as_json:
            print(check, flush=True)
    verdicts = Counter(check.passed for check in checks)
    counts = {"passed": verdicts[True], "failed": verdicts[False], "skipped": verdicts[None]}
    if as_json:
        print(json.dumps({**counts, "checks": list(map(asdict, checks))}))
    else:
        print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + ".")
    if verdicts[False]:
        raise typer.Exit(1)
    if not verdicts[True]:
        raise LagunaError("Nothing was compared: that takes a CUDA GPU, checksums or a full base.")
