"""Which outputs build on a work folder, so that it is deleted only when none needs it."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from sglang_laguna.checkpoint.markers import UNFINISHED_MARKER
from sglang_laguna.convert.work.begun import finished_id
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.convert.work.lock import unless_claimed
from sglang_laguna.convert.work.records import read_record, write_record
from sglang_laguna.storage.files import write_bytes

_UNKNOWN = "unknown"


@dataclass(frozen=True)
class Use:
    """One output's use of the folder, with the switches that hold for all of its runs."""

    out: str  # from the work folder, so that the two can be moved together
    keep_work: bool = False
    accept_uncalibrated: bool = False
    is_finished: bool = False


def read_use(work: Work, out: Path) -> Use:
    name = _relative(work, out)
    return _read(path) if (path := _path(work, name)).exists() else Use(name)


def record_use(work: Work, use: Use) -> None:
    if not (path := _path(work, use.out)).exists() or _read(path) != use:
        write_record(path, use)


def record_unknown_use(work: Work, is_own_plan: bool) -> None:
    """Earlier releases recorded no outputs, so others than this run's may still need the folder."""
    if _uses(work):
        return
    if not _is_in_an_output(work):  # any number may have named it
        record_use(work, Use(_UNKNOWN))
    elif not is_own_plan:
        record_use(work, Use(f"{_UNKNOWN} {work.conversion_id()}"))


def release(work: Work, out: Path, identity: str, keep_work: bool) -> list[str]:
    """Now that `out` is finished, delete the folder, or return the outputs that still need it."""
    if not work.folder.exists():
        return []
    use = read_use(work, out)
    own = _path(work, use.out)
    if not (own.exists() or _is_left_over(work, identity)):
        return []
    _path(work, f"{_UNKNOWN} {identity}").unlink(missing_ok=True)
    if keep_work or use.keep_work:
        if own.exists():
            record_use(work, replace(use, keep_work=True, is_finished=True))
        _keep_out_of_uploads(work, out)
        return []
    with unless_claimed(work.folder) as is_free:
        if waiting := _unfinished(work):
            own.unlink(missing_ok=True)
            _keep_out_of_uploads(work, out)
        elif is_free:  # or else the run that ends last does it
            work.remove()
    return waiting


def _keep_out_of_uploads(work: Work, out: Path) -> None:
    """It holds the calibration's tokens. git and the hub's client both obey this file."""
    folder, ignored = work.folder.resolve(), out / ".gitignore"
    if folder.is_relative_to(out.resolve()) and not ignored.exists():
        write_bytes(ignored, os.fsencode(f"/{folder.relative_to(out.resolve())}/\n"))


def _is_left_over(work: Work, identity: str) -> bool:
    """Whether it is half removed, or an earlier release made it for this conversion alone."""
    if _uses(work):
        return False
    return not work.plan_path.exists() or (
        _is_in_an_output(work) and work.conversion_id() == identity
    )


def _is_in_an_output(work: Work) -> bool:
    parent = work.folder.resolve().parent
    return (parent / UNFINISHED_MARKER).exists() or bool(finished_id(parent))


def _uses(work: Work) -> list[Use]:
    return [_read(path) for path in sorted(work.outputs_folder.glob("[!.]*.json"))]


def _unfinished(work: Work) -> list[str]:
    waiting = []
    for use in _uses(work):
        out = (work.folder.resolve() / use.out).resolve()
        if not (use.is_finished or finished_id(out)):
            waiting.append("an earlier output" if use.out.startswith(_UNKNOWN) else str(out))
    return waiting


def _read(path: Path) -> Use:
    return read_record(path, Use, "calibrate")


def _relative(work: Work, out: Path) -> str:
    return os.path.relpath(out.resolve(), work.folder.resolve())


def _path(work: Work, name: str) -> Path:
    return work.outputs_folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.json"
