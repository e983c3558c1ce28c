"""The entry point of `sglang-laguna`."""

import signal
import sys

import typer

from sglang_laguna.cli import convert, demo, eval, inspect, verify
from sglang_laguna.errors import LagunaError

app = typer.Typer(
    help="Hybrid NVFP4 and EXL3 mixture-of-experts checkpoints for SGLang.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (demo, convert, inspect, verify, eval):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def main() -> None:
    # Unwind as for Ctrl-C, so that servers stop and temporary files go.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # `nohup` ignores one
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        app()
    except LagunaError as error:
        sys.exit(f"error: {error}")
