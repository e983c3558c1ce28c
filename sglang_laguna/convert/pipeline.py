"""A conversion from start to finish, or one stage of it. Every stage skips what is done."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sglang_laguna.convert.estimate import Estimate
from sglang_laguna.convert.preflight import check_before_download, check_weights
from sglang_laguna.convert.request import Conversion, Request
from sglang_laguna.convert.settings import conversion_id
from sglang_laguna.convert.steps import run_stages
from sglang_laguna.convert.work import guards, sharing
from sglang_laguna.convert.work.begun import Begun, finished_id, mark_unfinished, read_begun
from sglang_laguna.convert.work.disk import require_space
from sglang_laguna.convert.work.lock import claimed
from sglang_laguna.convert.work.records import write_record
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import write_json


def convert(request: Request, say: Callable[[str], object] = print) -> bool:
    """Do what is asked and not yet done. Returns whether the output is now finished."""
    run = Conversion(request, say)
    if finished_id(run.out):
        _check_finished(run)
        guards.require_whole(run.out)
    elif _is_ready(run):
        _work(run)
    if not (identity := finished_id(run.out)):
        return False
    if not request.dry_run and (
        waiting := sharing.release(run.work, run.out, identity, request.keep_work)
    ):
        say(f"{run.work.folder} is not deleted, since {waiting[0]} may still need it.")
    return True


def _is_ready(run: Conversion) -> bool:
    """Make the checks, and say what the run will take. A dry run ends there."""
    dry_run, has_text = run.request.dry_run, check_before_download(run)
    if run.needs_source and not run.source_is_local:
        if dry_run or not run.work.calibration_path.exists():
            run.say(Estimate(run, None, run.wanted_tokens).summary())
        if dry_run:
            return False
    check_weights(run)
    if has_text:
        guards.check_settings(run.out, run.work, run.calibration, run.settings)
    tokens = run.calibration.tokens if has_text else run.wanted_tokens
    estimate = Estimate(run, run.source if run.needs_source else None, tokens)
    run.say(estimate.summary())
    if run.needs_source:
        source = run.source
        if source.unlisted_drafts or any(map(source.spec.is_draft, source.base.names)):
            run.say("The MTP layers are copied as they are.")
    if not (run.begun or run.draws_text) and run.needs_source:
        run.say(f"It uses the calibration in {run.work.folder}, of {tokens} tokens.")
    require_space(estimate.disk_needs())
    return not dry_run


def _work(run: Conversion) -> None:
    with (
        claimed(run.out, partial(_mark_output, run), partial(_is_marked, run)),
        claimed(run.work.folder, partial(_set_up_work, run), partial(_is_set_up, run)),
    ):
        use = _record_use(run)
        if finished_id(run.out):  # by another run, since the checks
            _check_finished(run)
        else:
            run_stages(run, use.accept_uncalibrated)


def _mark_output(run: Conversion) -> None:
    """Another run may have come between the checks and the lock, so they are made again."""
    if not finished_id(run.out):
        guards.check_settings(run.out, run.work, run.calibration, run.settings)
        begun = Begun(run.calibration, run.settings, run.work.folder)
        begun = replace(begun, text_file=run.text_file, wanted_tokens=run.wanted_tokens)
        mark_unfinished(run.out, begun)


def _is_marked(run: Conversion) -> bool:
    if (begun := read_begun(run.out)) is None:
        return False
    has_our_work = begun.work in (None, run.work.folder.resolve())
    return has_our_work and (begun.calibration, begun.plan) == (run.calibration, run.settings)


def _set_up_work(run: Conversion) -> None:
    work = run.work
    guards.check_settings(run.out, work, run.calibration, run.settings)
    own_plans = run.settings, run.begun and run.begun.plan
    if work.plan_path.exists():
        sharing.record_unknown_use(work, work.plan() in own_plans)
    if not work.calibration_path.exists():
        write_json(work.config_path, run.source.config)
        write_record(work.calibration_path, run.calibration)
    _record_use(run)
    if (changes := guards.record_plan(work, run.settings)) and run.begun:
        run.say(f"The plan has changed: {changes}.")


def _is_set_up(run: Conversion) -> bool:
    with suppress(LagunaError):
        return (run.work.calibration(), run.work.plan()) == (run.calibration, run.settings)
    return False


def _record_use(run: Conversion) -> sharing.Use:
    use, request = sharing.read_use(run.work, run.out), run.request
    if use.is_finished:  # by a conversion that has since been taken away
        use = sharing.Use(use.out)
    use = sharing.Use(
        use.out,
        use.keep_work or request.keep_work,
        use.accept_uncalibrated or request.accept_uncalibrated,
    )
    sharing.record_use(run.work, use)
    return use


def _check_finished(run: Conversion) -> None:
    begun, stage = read_begun(run.out), run.request.stage
    # A stage that lost a race against the run that finished has nothing to complain of.
    if stage and run.begun and run.begun.work:
        return
    if stage or finished_id(run.out) != conversion_id(run.calibration, run.settings):
        changes = (
            "" if stage or not begun else guards.changes_since(begun, run.calibration, run.settings)
        )
        made = f", made with other settings ({changes})" if changes else ""
        raise LagunaError(f"{run.out} already holds a finished model{made}; choose a new folder")
