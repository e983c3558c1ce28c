"""Which folders a conversion may write to, and which earlier results it may build on."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.layouts.published.tier_map import map_name
from sglang_laguna.checkpoint.markers import CONFIG_KEY, UNFINISHED_MARKER
from sglang_laguna.convert.data.tokens import load_tokenizer
from sglang_laguna.convert.outputs.published import TAIL_FOLDER
from sglang_laguna.convert.settings import CalibrationSettings, PlanSettings, differences, record_of
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.convert.work.records import write_record
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.checksums import changed_files, read_checksums
from sglang_laguna.storage.fields import as_object
from sglang_laguna.storage.files import errors_at, read_json, write_json


def refuse_overlap(source: Path, out: Path, work: Work) -> None:
    for folder in (out, work.folder):
        if folder.resolve().is_relative_to(source.resolve()):
            raise LagunaError(f"{folder} lies in the source, which is never written to")


def finished_id(out: Path) -> str | None:
    """The id of the finished conversion in `out`, if that is what it holds."""
    if (out / UNFINISHED_MARKER).exists():
        return None
    maps = sorted((out / TAIL_FOLDER).glob(map_name("*")))
    if maps:
        return read_json(maps[0]).get("conversion_id")
    if not (out / "config.json").exists():
        return None
    with suppress(LagunaError):  # someone else's file, which `refuse_foreign` reports
        record = read_json(out / "config.json").get(CONFIG_KEY)
        return record.get("conversion_id") if isinstance(record, dict) else None
    return None


def require_whole(out: Path) -> None:
    """Refuse to call a folder finished that has since lost a file, or part of one."""
    try:
        if fault := next(changed_files(out, read_checksums(out)), None):
            raise LagunaError(f"{fault}.")
        open_checkpoint(out)
        load_tokenizer(out)
    except LagunaError as error:
        raise LagunaError(
            f"{out} was finished, but is damaged: {str(error).rstrip('.')}. "
            "Restore it, or convert into a new folder."
        ) from None


def refuse_foreign(out: Path, work: Work) -> None:
    """Take only folders that are new, empty or ours, so that nothing is ever overwritten."""
    if out.resolve().is_relative_to(work.folder.resolve()):
        raise LagunaError(f"--work {work.folder} must not hold the output, since it is deleted")
    # Both may have been copied here from another host.
    ours = [work.folder, out / TAIL_FOLDER] if work.plan_path.exists() else [work.folder]
    for folder, proof in ((out, out / UNFINISHED_MARKER), (work.folder, work.config_path)):
        with errors_at(folder):
            if not folder.exists() or proof.exists():
                continue
            entries = (path for path in folder.iterdir() if not path.name.startswith("."))
            if any(path not in ours and path.name != "lost+found" for path in entries):
                raise LagunaError("the folder is not empty; choose a new one.")


def mark_unfinished(
    out: Path, work: Work, calibration: CalibrationSettings, plan: PlanSettings
) -> None:
    """The marker holds the settings too, since another output may change or delete `work`."""
    record = {"work": str(work.folder.resolve()), "settings": _fields(calibration, plan)}
    write_json(out / UNFINISHED_MARKER, record)


def check_settings(
    out: Path, work: Work, calibration: CalibrationSettings, plan: PlanSettings
) -> None:
    _check_calibration(work, calibration)
    _check_output(out, work, calibration, plan)


def is_recorded(
    out: Path, work: Work, calibration: CalibrationSettings, plan: PlanSettings
) -> bool:
    """Whether both folders are set up for exactly these settings."""
    with suppress(LagunaError):
        marked = read_json(out / UNFINISHED_MARKER).get("settings")
        recorded = work.calibration(), work.plan()
        return marked == _fields(calibration, plan) and recorded == (calibration, plan)
    return False


def _check_calibration(work: Work, given: CalibrationSettings) -> None:
    if not work.calibration_path.exists():
        return
    if changes := differences(asdict(work.calibration()), asdict(given)):
        raise LagunaError(
            f"{work.folder} was calibrated with other settings ({changes}); "
            "repeat those, or delete it and the output to start again"
        )


def _check_output(
    out: Path, work: Work, calibration: CalibrationSettings, plan: PlanSettings
) -> None:
    """Settings may change until something has been made from them."""
    if not (any(out.glob("*.safetensors")) or any((out / TAIL_FOLDER).rglob("*.safetensors"))):
        return
    if (out / UNFINISHED_MARKER).exists():
        started = read_json(out / UNFINISHED_MARKER)
        if not work.plan_path.exists() and started.get("work") != str(work.folder.resolve()):
            raise LagunaError(
                f"{out} was started with the work folder {started.get('work')}; "
                "name it with --work, or choose a new output folder"
            )
        with errors_at(out / UNFINISHED_MARKER):
            recorded = as_object(started.get("settings"), "settings")
    else:  # the tail was copied here, with the work folder
        recorded = _fields(work.calibration(), work.plan())
    if changes := differences(recorded, _fields(calibration, plan)):
        raise LagunaError(
            f"{out} was started with other settings ({changes}); "
            "repeat those, or choose a new folder"
        )


def record_calibration(work: Work, source: Source, settings: CalibrationSettings) -> None:
    write_json(work.config_path, source.config)
    write_record(work.calibration_path, settings)


def record_plan(work: Work, settings: PlanSettings) -> str:
    """Returns how the plan differs from the one that it replaces, if there was one."""
    changes = ""
    if work.plan_path.exists():
        if not (changes := differences(asdict(work.plan()), asdict(settings))):
            return ""
        work.forget_plan()
    write_record(work.plan_path, settings)
    return changes


def _fields(calibration: CalibrationSettings, plan: PlanSettings) -> dict[str, Any]:
    return record_of(calibration) | record_of(plan)
