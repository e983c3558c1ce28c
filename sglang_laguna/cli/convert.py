"""`sglang-laguna convert`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from sglang_laguna.backend import FLAG
from sglang_laguna.cli.options import Revision, check_revision
from sglang_laguna.convert.options import (
    COPIED,
    DEFAULT_BPW,
    DEFAULT_MIN_ROUTED_TOKENS,
    DEFAULT_TOKENS,
    LEAST_BPW,
    MOST_BPW,
    USUAL_LINEAR_BITS,
    CodebookName,
    Engine,
    Stage,
)


def _option(panel: str, text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


def command(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A model folder or a hub id.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or unfinished folder.")],
    revision: Revision = None,
    bpw: Annotated[
        float | None,
        _option(
            "Plan",
            f"The routed experts' mean bits a weight, {LEAST_BPW:g} to {MOST_BPW:g} "
            f"(default {DEFAULT_BPW:g}).",
            "BITS",
        ),
    ] = None,
    rates: Annotated[
        str | None,
        _option(
            "Plan", "The rates that --bpw may use, as in 2,3,4 (default: those near it).", "LIST"
        ),
    ] = None,
    codebook: Annotated[
        CodebookName | None,
        typer.Option(
            help="With --bpw: mul1 (the default) is EXL3's. pair decodes faster, "
            "but only this backend reads it.",
            case_sensitive=False,
            rich_help_panel="Plan",
            show_default=False,
        ),
    ] = None,
    linear_bits: Annotated[
        int | None,
        _option(
            "Plan",
            f"With --bpw, the bits of attention, dense MLPs, shared experts and the head: 1 to 8, "
            f"or {COPIED} to copy them (default {USUAL_LINEAR_BITS}, or --bpw if that is more).",
            "BITS",
        ),
    ] = None,
    hedge: Annotated[
        bool | None,
        _option(
            "Plan",
            "Allow for text unlike the calibration's when choosing rates (the default).",
            None,
            "--hedge/--no-hedge",
        ),
    ] = None,
    half_rates: Annotated[
        bool | None,
        _option(
            "Plan",
            "Choose among 1.5, 2.5 and 3.5 bits too (the default).",
            None,
            "--half-rates/--no-half-rates",
        ),
    ] = None,
    engine: Annotated[
        Engine | None, _option("Plan", "Write a pack that this engine loads too.", None, "--for")
    ] = None,
    tier: Annotated[
        str | None, _option("Plan", "Write the published layout instead: TR3 or TR2.", "TIER")
    ] = None,
    expert_gib: Annotated[
        float | None,
        _option("Plan", "Fill this much memory with routed experts, instead of a tier.", "GIB"),
    ] = None,
    bits: Annotated[
        int | None,
        _option("Plan", "The tail's bits with --expert-gib: 2, 3 (the default) or 4.", "BITS"),
    ] = None,
    hot_layers: Annotated[
        str | None,
        _option("Plan", "Keep every expert of these layers in NVFP4, as in 1,40-47.", "LAYERS"),
    ] = None,
    keep_layers: Annotated[
        str | None, _option("Plan", "Leave these layers as they are in SRC.", "LAYERS")
    ] = None,
    compensate: Annotated[
        bool | None,
        _option(
            "Plan",
            "Make new NVFP4 experts by GPTQ (the default), or by plain rounding.",
            None,
            "--compensate/--no-compensate",
        ),
    ] = None,
    min_routed_tokens: Annotated[
        int | None,
        _option(
            "Plan",
            f"Calibration tokens that a tail expert needs (default {DEFAULT_MIN_ROUTED_TOKENS}).",
            "N",
        ),
    ] = None,
    accept_uncalibrated: Annotated[
        bool,
        _option(
            "Plan",
            "Encode experts that got too few tokens without Hessians.",
            None,
            "--accept-uncalibrated",
        ),
    ] = False,
    accept_errors: Annotated[
        bool,
        _option(
            "Plan", "Keep experts whose encoding error is over the limit.", None, "--accept-errors"
        ),
    ] = False,
    calibration: Annotated[
        Path | None,
        _option(
            "Calibration",
            "Plain text, or texts or chats in JSON or Parquet (default: our chats and a corpus).",
            "FILE",
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        _option("Calibration", f"How many tokens to use (default {DEFAULT_TOKENS}).", "N"),
    ] = None,
    chats: Annotated[
        bool | None,
        _option(
            "Calibration",
            "Mix chats into the default text (the default), or use exllamav3's corpus alone.",
            None,
            "--chats/--no-chats",
        ),
    ] = None,
    stage: Annotated[Stage | None, _option("Splitting the work", "Run only this stage.")] = None,
    layers: Annotated[
        str | None,
        _option("Splitting the work", "Work only on these layers.", "LAYERS", "--layers"),
    ] = None,
    work: Annotated[
        Path | None, _option("Splitting the work", "The scratch folder (default OUT/work).", "DIR")
    ] = None,
    keep_work: Annotated[
        bool,
        _option("Splitting the work", "Keep the scratch folder at the end.", None, "--keep-work"),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check, print the size, disk and time needed, and stop."),
    ] = False,
) -> None:
    """Convert a MoE checkpoint into a hybrid one. Run it again to resume."""
    from sglang_laguna.convert.pipeline import convert
    from sglang_laguna.convert.request import Request
    from sglang_laguna.convert.settings import CalibrationOptions, PlanOptions

    check_revision(source, revision)
    request = Request(
        source,
        out,
        CalibrationOptions(calibration, tokens, chats),
        PlanOptions(
            tier,
            expert_gib,
            bits,
            hot_layers,
            keep_layers,
            min_routed_tokens,
            bpw,
            rates,
            compensate,
            linear_bits,
            codebook=codebook,
            hedge=hedge,
            half_rates=half_rates,
            engine=engine,
        ),
        accept_uncalibrated,
        accept_errors,
        stage,
        layers,
        work,
        keep_work,
        dry_run,
        revision,
    )
    if convert(request, typer.echo):
        typer.echo(f"{out} is finished. Serve it with:")
        typer.echo(f"  sglang serve --model-path {shlex.quote(str(out))} {FLAG}")
