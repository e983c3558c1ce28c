"""`sglang-laguna demo`."""

from typing import Annotated

import typer


def command(
    server_arguments: Annotated[
        list[str] | None, typer.Argument(help="More arguments for `sglang serve`, after `--`.")
    ] = None,
) -> None:
    """Serve a small random checkpoint with SGLang, and compare it with transformers."""
    from sglang_laguna.demo.run import run_demo

    run_demo(server_arguments or ())
