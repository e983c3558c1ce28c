"""What an output folder says of the conversion that was begun, or finished, in it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from sglang_laguna.checkpoint.layouts.published.tier_map import map_name
from sglang_laguna.checkpoint.markers import CONFIG_KEY, UNFINISHED_MARKER
from sglang_laguna.convert.settings import CalibrationSettings, PlanSettings, record_of
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.convert.work.records import parse_record
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, write_json

TAIL_FOLDER = "tail"
WORK_FOLDER = "work"
_Settings = TypeVar("_Settings", CalibrationSettings, PlanSettings)


@dataclass(frozen=True)
class Begun:
    calibration: CalibrationSettings
    plan: PlanSettings
    work: Path | None = None  # this and the next two only until it is finished
    text_file: Path | None = None
    wanted_tokens: int | None = None  # more than were drawn, if the text ran out
    revision: str | None = None  # only once it is finished


@dataclass(frozen=True)
class _Marker:
    work: str
    settings: dict[str, Any]
    out: str | None = None
    text_file: str | None = None
    wanted_tokens: int | None = None


def read_begun(out: Path) -> Begun | None:
    if (path := out / UNFINISHED_MARKER).exists():
        if begun := _from_marker(out, read_json(path)):
            return begun
        raise LagunaError(f"{path} is damaged; choose a new folder, with the same --work")
    record = _finished_record(out)
    calibration = _object(record.get("calibration"))
    made_from = _picked(CalibrationSettings, calibration)
    plan = _picked(PlanSettings, _object(record.get("settings") or calibration.get("plan")))
    revision = (_object(record.get("source")) or calibration).get("revision")
    return Begun(made_from, plan, revision=revision) if made_from and plan else None


def mark_unfinished(out: Path, begun: Begun) -> None:
    """The marker holds the settings too, since another output may change those in the work."""
    assert begun.work
    marker = _Marker(
        str(begun.work.resolve()),
        record_of(begun.calibration) | record_of(begun.plan),
        str(out.resolve()),
        str(begun.text_file) if begun.text_file else None,
        begun.wanted_tokens,
    )
    write_json(out / UNFINISHED_MARKER, record_of(marker))


def finished_id(out: Path) -> str | None:
    """The id of the finished conversion in `out`, if that is what it holds."""
    if (out / UNFINISHED_MARKER).exists():
        return None
    return _finished_record(out).get("conversion_id")


def _finished_record(out: Path) -> dict[str, Any]:
    if maps := sorted((out / TAIL_FOLDER).glob(map_name("*"))):
        return read_json(maps[0])
    with suppress(LagunaError):  # absent, or someone else's file, which `refuse_foreign` reports
        return _object(read_json(out / "config.json").get(CONFIG_KEY))
    return {}


def _from_marker(out: Path, content: dict[str, Any]) -> Begun | None:
    if (marker := parse_record(_Marker, content)) is None:
        return None
    calibration = _picked(CalibrationSettings, marker.settings)
    plan = _picked(PlanSettings, marker.settings)
    if not (calibration and plan):
        return None
    # A folder that was moved took the scratch folder in it along.
    inner = Work(out / WORK_FOLDER)
    has_moved = marker.out != str(out.resolve()) and inner.config_path.exists()
    work = inner.folder.resolve() if has_moved else Path(marker.work)
    text_file = Path(marker.text_file) if marker.text_file else None
    return Begun(calibration, plan, work, text_file, marker.wanted_tokens)


def _picked(kind: type[_Settings], record: dict[str, Any]) -> _Settings | None:
    names = {field.name for field in fields(kind)}
    return parse_record(kind, {name: record[name] for name in names & record.keys()})


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
