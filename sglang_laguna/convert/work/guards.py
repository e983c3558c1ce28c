"""Which folders a conversion may write to, and which earlier results it may build on."""

from __future__ import annotations

from pathlib import Path

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.markers import UNFINISHED_MARKER
from sglang_laguna.convert.data.tokens import load_tokenizer
from sglang_laguna.convert.settings import CalibrationSettings, PlanSettings, differences
from sglang_laguna.convert.work.begun import TAIL_FOLDER, Begun, read_begun
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.convert.work.records import write_record
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.checksums import changed_files, read_checksums
from sglang_laguna.storage.files import errors_at


def refuse_overlap(source: Path, out: Path, work: Work) -> None:
    for folder in (out, work.folder):
        if folder.resolve().is_relative_to(source.resolve()):
            raise LagunaError(f"{folder} lies in the source, which is never written to")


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


def check_settings(
    out: Path, work: Work, calibration: CalibrationSettings, plan: PlanSettings
) -> None:
    """The calibration may not change, and the plan only until something has been made from it."""
    if work.calibration_path.exists() and (changes := differences(work.calibration(), calibration)):
        raise LagunaError(
            f"{work.folder} was calibrated with other settings ({changes}); "
            "repeat those, or choose a new output folder and scratch folder"
        )
    begun = read_begun(out)
    if not (_has_weights(out) or (begun and _has_encoded(begun))):
        return
    # Without a marker, the tail was copied here with the work folder.
    begun = begun or Begun(work.calibration(), work.plan())
    if begun.work not in (None, work.folder.resolve()) and not work.plan_path.exists():
        raise LagunaError(
            f"{out} was started with the work folder {begun.work}; "
            "name it with --work, or choose a new output folder"
        )
    if changes := changes_since(begun, calibration, plan):
        raise LagunaError(
            f"{out} was started with other settings ({changes}); repeat those, or choose a new "
            f"folder. With --work {work.folder}, it reuses what it can"
        )


def changes_since(begun: Begun, calibration: CalibrationSettings, plan: PlanSettings) -> str:
    changes = differences(begun.calibration, calibration), differences(begun.plan, plan)
    return "; ".join(filter(None, changes))


def record_plan(work: Work, settings: PlanSettings) -> str:
    """Returns how the plan differs from the one that it replaces, if there was one."""
    changes = ""
    if work.plan_path.exists():
        if not (changes := differences(work.plan(), settings)):
            return ""
        work.forget_plan()
    write_record(work.plan_path, settings)
    return changes


def _has_weights(out: Path) -> bool:
    return any(out.glob("*.safetensors")) or any((out / TAIL_FOLDER).rglob("*.safetensors"))


def _has_encoded(begun: Begun) -> bool:
    """Whether matrices that this output may need wait in its work folder."""
    if not (begun.work and begun.plan.bpw and (work := Work(begun.work)).has_encoded()):
        return False
    # If its plan is there but never got through, those are another output's.
    return work.is_planned() or not work.plan_path.exists() or work.plan() != begun.plan
