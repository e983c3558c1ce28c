"""The entry point of `sglang-laguna`."""

import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import sglang_laguna
from sglang_laguna.cli import bench, build, convert, demo, eval, fit, inspect, verify
from sglang_laguna.cli.options import warn
from sglang_laguna.environment import unknown_settings
from sglang_laguna.errors import LagunaError


class _PlainSwitches:
    """Typer would show each switch as taking a `<bool>`."""

    def get_params(self, ctx: Any) -> list[Any]:
        params = super().get_params(ctx)  # type: ignore[misc]
        for param in params:
            if getattr(param, "is_flag", False):
                param.metavar = ""
        return params


class _Group(_PlainSwitches, TyperGroup):
    pass


class _Command(_PlainSwitches, TyperCommand):
    pass


app = typer.Typer(
    cls=_Group,
    help="EXL3 and 4-bit-float mixture-of-experts checkpoints for SGLang.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for module in (demo, fit, convert, inspect, build, bench, verify, eval):
    app.command(module.__name__.rpartition(".")[2], cls=_Command)(module.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sglang-laguna {sglang_laguna.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    warn(*unknown_settings())


def main() -> None:
    # Unwind as for Ctrl-C, so that servers stop and temporary files go.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # `nohup` ignores one
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        app()
    except LagunaError as error:
        sys.exit(f"error: {error}")
