"""A conversion from start to finish, or one stage of it. Every stage skips what is done."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from sglang_laguna.convert.data.tokens import prefix_digests
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.estimate import Estimate
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.preflight import check_before_download, check_weights
from sglang_laguna.convert.request import Conversion, Request
from sglang_laguna.convert.settings import conversion_id
from sglang_laguna.convert.sources.expert import StoredExpert
from sglang_laguna.convert.stages.backward import backpropagate
from sglang_laguna.convert.stages.calibrate import calibrate, pending_layers
from sglang_laguna.convert.stages.encode import encode_layer
from sglang_laguna.convert.stages.pack import pack
from sglang_laguna.convert.stages.plan import export_tail, plan
from sglang_laguna.convert.stages.sensitivity import measure_sensitivity
from sglang_laguna.convert.work import guards
from sglang_laguna.convert.work.disk import require_space
from sglang_laguna.convert.work.lock import alone_in, claimed
from sglang_laguna.convert.work.provenance import check_source, record_text
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.progress import progress

__all__ = ["Request", "convert"]


def convert(request: Request, say: Callable[[str], object] = print) -> bool:
    """Do what is asked and not yet done. Returns whether the output is now finished."""
    run = Conversion(request, say)
    if finished := guards.finished_id(run.out):
        return _already_finished(run, finished)
    check_before_download(run)
    if run.needs_source and not run.source_is_local:
        if request.dry_run or not run.work.calibration_path.exists():
            say(Estimate(run, None, run.wanted_tokens).summary())
        if request.dry_run:
            return False
    check_weights(run)
    guards.check_settings(run.out, run.work, run.calibration, run.settings)
    estimate = Estimate(run, run.source if run.needs_source else None, run.calibration.tokens)
    say(estimate.summary())
    if run.needs_source and any(map(run.source.spec.is_draft, run.source.base.names)):
        say("The MTP layers are copied as they are.")
    require_space(estimate.disk_needs())
    if request.dry_run:
        return False
    is_recorded = partial(guards.is_recorded, run.out, run.work, run.calibration, run.settings)
    with claimed([run.out, run.work.folder], partial(_record, run), is_recorded):
        return _run_stages(run)


def _run_stages(run: Conversion) -> bool:
    if run.needs_source:
        check_source(run.work, run.source)
    if Stage.CALIBRATE in run.stages:
        _calibrate(run)
    if Stage.PLAN in run.stages:
        _plan(run)
    if Stage.ENCODE in run.stages:
        _encode(run)
    return Stage.PACK in run.stages and _pack(run)


def _record(run: Conversion) -> None:
    """Another run may have come between the checks and the lock, so they are made again."""
    if guards.finished_id(run.out):
        raise LagunaError(f"another run has just finished a model in {run.out}")
    guards.check_settings(run.out, run.work, run.calibration, run.settings)
    guards.mark_unfinished(run.out, run.work, run.calibration, run.settings)
    if not run.work.calibration_path.exists():
        guards.record_calibration(run.work, run.source, run.calibration)
    if changes := guards.record_plan(run.work, run.settings):
        run.say(f"The plan has changed: {changes}.")


def _already_finished(run: Conversion, identity: str) -> bool:
    if run.request.stage or identity != conversion_id(run.calibration, run.settings):
        made = "" if run.request.stage else ", made with other settings"
        raise LagunaError(f"{run.out} already holds a finished model{made}; choose a new folder")
    guards.require_whole(run.out)
    # A run that was killed while cleaning up left scratch, unless that now serves another.
    is_ours = run.work.plan_path.exists() and run.work.conversion_id() == identity
    if is_ours and not (run.request.keep_work or run.request.dry_run):
        run.work.remove()
    return True


def _calibrate(run: Conversion) -> None:
    source, work, layers = run.source, run.work, run.calibrated_layers
    record_text(work, prefix_digests(run.rows))
    # Each layer's states replace the last's, so runs that stand side by side take turns here.
    with alone_in(work.layer(run.spec.sparse_layers[0]).folder):
        if run.settings.bpw:
            backpropagate(source, work, run.rows, layers)
            measure_sensitivity(source, work, layers)
        else:
            calibrate(source, work, run.rows, layers, run.layers_with_inputs)


def _plan(run: Conversion) -> None:
    source, work, settings = run.source, run.work, run.settings
    if missing := pending_layers(work, run.layers, ()):
        raise LagunaError(f"layer {missing[0]} is not calibrated; run --stage calibrate first")
    plan(source, work, settings, run.layers, run.request.accept_uncalibrated)
    if run.split_layers and not any(map(run.output.jobs, run.split_layers)):
        run.say("The budget keeps every expert of these layers hot, so nothing is trellis-coded.")
    if run.request.stage == Stage.PLAN:
        for layer in run.split_layers:
            export_tail(source, work, layer)


def _encode(run: Conversion) -> None:
    work, output, layers = run.work, run.output, run.split_layers
    for layer in layers:
        output.check_written(layer)
    pending = {layer: jobs for layer in layers if (jobs := output.pending(layer))}
    if not pending:
        return
    if compute_device().type == "cuda":
        run.say("Loading exllamav3. The first time, it compiles for several minutes.")
    total = sum(job.matrices for layer in layers for job in output.jobs(layer))
    left = sum(job.matrices for jobs in pending.values() for job in jobs)
    with progress("encode", total, "expert", total - left, len(PROJECTIONS)) as bar:
        for layer, jobs in pending.items():
            lenient = run.request.accept_errors
            if accepted := encode_layer(
                work, jobs, _expert_reader(run, layer), output.write, bar.update, lenient
            ):
                run.say(f"Layer {layer} keeps experts over the limit: {', '.join(accepted)}.")
            if run.request.stage is None:
                work.layer(layer).weights_path.unlink(missing_ok=True)


def _expert_reader(run: Conversion, layer: int) -> Callable[[int], StoredExpert]:
    files = run.work.layer(layer)
    if run.needs_source and not files.weights_path.exists():
        return partial(run.source.read_expert, layer)
    return files.tail_weights().__getitem__


def _pack(run: Conversion) -> bool:
    check_source(run.work, run.source)  # encoding may have taken hours
    if lacking := pack(run.source, run.output, run.chosen):
        if len(run.chosen) == len(run.spec.sparse_layers):
            raise LagunaError(f"{run.out} cannot be finished: {lacking}; run --stage encode first")
        run.say(f"{run.out} is not finished yet: {lacking}.")
        return False
    if not run.request.keep_work:
        run.work.remove()
    return True
