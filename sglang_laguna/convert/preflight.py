"""Refusing what cannot succeed, each thing as early as it can be known."""

from __future__ import annotations

from collections.abc import Callable

from sglang_laguna.checkpoint.description import is_exl3
from sglang_laguna.convert.data.tokens import check_token_count
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.options import COPIED, Stage
from sglang_laguna.convert.outputs.description import portable_files
from sglang_laguna.convert.quantizers.search import require_search
from sglang_laguna.convert.request import Conversion
from sglang_laguna.convert.sources.model import empty_model
from sglang_laguna.convert.sources.names import stored_names
from sglang_laguna.convert.stages.plan_rates import fixed_bits, layer_weights
from sglang_laguna.convert.work import guards
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import MXFP4
from sglang_laguna.formats.nvfp4 import GROUP
from sglang_laguna.storage.files import user_path


def check_before_download(run: Conversion) -> bool:
    """From the options, the folders, the text and the source's config.

    A dry run only names the software that it lacks. Returns whether it has its text.
    """
    if run.source_is_local:
        guards.refuse_overlap(user_path(run.request.source), run.out, run.work)
    guards.refuse_foreign(run.out, run.work)
    spec, settings = run.spec, run.settings
    encodes = run.recipe.split_layers or settings.linear_bits != COPIED
    if Stage.ENCODE in run.stages and encodes:
        _is_installed(run, lambda: require_search(compute_device()))
    if not run.needs_source:
        return True
    _check_model(run)
    if not run.source_is_local:
        # No stored type is smaller than MXFP4.
        least = dict.fromkeys((*settings.hot_layers, *settings.keep_layers), MXFP4.bits)
        kept_bytes = int(len(settings.keep_layers) * MXFP4.bits * layer_weights(spec) / 8)
        run.recipe.check_budget(least, kept_bytes)
    if Stage.CALIBRATE in run.stages:
        empty_model(run.description)
    if not run.draws_text:
        return True
    if run.text_file and run.request.calibration.chats is not None:
        raise LagunaError(f"--chats and --no-chats are for the default text, not {run.text_file}")
    if not (run.text_file or _is_installed(run, lambda: run.documents)):
        return False
    check_token_count(run.documents, run.wanted_tokens)
    return True


def check_weights(run: Conversion) -> None:
    """From the headers of the source's shards."""
    if not run.needs_source:
        return
    source, settings = run.source, run.settings
    if Stage.CALIBRATE in run.stages:
        stored_names(empty_model(source), source)
    kept_bytes = sum(source.expert_bytes()[layer] for layer in settings.keep_layers)
    run.recipe.check_budget(fixed_bits(source, settings), kept_bytes)
    run.recipe.check_model(source)


def _is_installed(run: Conversion, require: Callable[[], object]) -> bool:
    try:
        require()
    except LagunaError as error:
        if not run.request.dry_run:
            raise
        run.say(f"Before the real run: {error}.")
        return False
    return True


def _check_model(run: Conversion) -> None:
    description, spec, settings = run.description, run.spec, run.settings
    if is_exl3(description.raw_quantization):
        raise LagunaError(f"{run.request.source} is EXL3 already; convert the model behind it")
    _check_scheme(description.raw_quantization)
    portable_files(description)
    if settings.keep_layers and spec.family.loads_only_stacks and description.raw_quantization:
        raise LagunaError("--keep-layers cannot keep this model's quantized stacks of experts")
    if settings.hot_layers and spec.unusual_experts:
        raise LagunaError(f"--hot-layers cannot make 4-bit floats of {spec.unusual_experts}")
    if settings.hot_layers and spec.width % GROUP:
        raise LagunaError(f"NVFP4 needs a width that is a multiple of {GROUP}, not {spec.width}")
    run.recipe.check_model(description)


def _check_scheme(raw: object) -> None:
    method = str(raw.get("quant_method", "modelopt")).lower() if isinstance(raw, dict) else "fp8"
    if not method.startswith(("compressed", "modelopt", "fp8", "mxfp")):
        raise LagunaError(
            f"the source is quantized by {method[:40]!r}; "
            "it must be unquantized, or FP8, NVFP4 or MXFP4"
        )
