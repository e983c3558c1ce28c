"""Refusing what cannot succeed, each thing as early as it can be known."""

from __future__ import annotations

from sglang_laguna.checkpoint.description import is_exl3
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.outputs.description import portable_files
from sglang_laguna.convert.quantizers.search import require_search
from sglang_laguna.convert.request import Conversion
from sglang_laguna.convert.sources.model import empty_model
from sglang_laguna.convert.sources.names import stored_names
from sglang_laguna.convert.stages.plan_rates import budget_of, fixed_bits, layer_weights
from sglang_laguna.convert.stages.plan_tiers import hot_total
from sglang_laguna.convert.work import guards
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import MXFP4
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.formats.nvfp4 import GROUP
from sglang_laguna.storage.files import user_path


def check_before_download(run: Conversion) -> None:
    """From the options, the folders, the text and the source's config."""
    if Stage.ENCODE in run.stages and not run.request.plan.has_no_tail:
        require_search(compute_device())
    if run.source_is_local:
        guards.refuse_overlap(user_path(run.request.source), run.out, run.work)
    guards.refuse_foreign(run.out, run.work)
    if not run.needs_source:
        return
    _check_model(run)
    if Stage.CALIBRATE in run.stages:
        empty_model(run.description)
        run.documents  # noqa: B018 (reading them checks them)
    if not run.source_is_local:
        # No stored type is smaller than MXFP4.
        spec, settings = run.spec, run.settings
        least = dict.fromkeys((*settings.hot_layers, *settings.keep_layers), MXFP4.bits)
        _check_budget(
            run, least, int(len(settings.keep_layers) * MXFP4.bits * layer_weights(spec) / 8)
        )


def check_weights(run: Conversion) -> None:
    """From the headers of the source's shards."""
    if not run.needs_source:
        return
    source, settings = run.source, run.settings
    if Stage.CALIBRATE in run.stages:
        stored_names(empty_model(source), source)
    kept_bytes = sum(source.expert_bytes()[layer] for layer in settings.keep_layers)
    _check_budget(run, fixed_bits(source, settings), kept_bytes)
    if not settings.bpw and MXFP4 in map(source.float4, run.spec.sparse_layers):
        raise _only_bpw("MXFP4 experts")


def _check_model(run: Conversion) -> None:
    description, spec, settings = run.description, run.spec, run.settings
    if is_exl3(description.raw_quantization):
        raise LagunaError(f"{run.request.source} is EXL3 already; convert the model behind it")
    _check_scheme(description.raw_quantization)
    portable_files(description)
    if settings.hot_layers and spec.width % GROUP:
        raise LagunaError(f"NVFP4 needs a width that is a multiple of {GROUP}, not {spec.width}")
    if settings.bpw:
        return
    if spec.width % ROTATION:
        raise _only_bpw(f"a width of {spec.width}, which is no multiple of {ROTATION}")
    if description.raw_quantization and not description.quantization:
        raise _only_bpw("weights that are quantized, but not to NVFP4")


def _check_scheme(raw: object) -> None:
    method = str(raw.get("quant_method", "modelopt")).lower() if isinstance(raw, dict) else "fp8"
    if not method.startswith(("compressed", "modelopt", "fp8", "mxfp")):
        raise LagunaError(
            f"the source is quantized by {method[:40]!r}; "
            "it must be unquantized, or FP8, NVFP4 or MXFP4"
        )


def _check_budget(run: Conversion, fixed: dict[int, float], kept_bytes: int) -> None:
    if run.settings.bpw:
        budget_of(run.spec, run.settings, fixed)
    else:
        hot_total(run.spec, run.settings, kept_bytes)


def _only_bpw(what: str) -> LagunaError:
    return LagunaError(f"the published layout cannot hold {what}; convert this model with --bpw")
