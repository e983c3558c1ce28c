"""Typed access to JSON from strangers. Numbers and truth values may be written as strings."""

from __future__ import annotations

import math
import reprlib
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from sglang_laguna.errors import LagunaError

Model = TypeVar("Model", bound=BaseModel)

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring = 2, 120


def shown(value: object) -> str:
    """`value` for a message: one short line, whatever its size."""
    return "missing" if value is None else _SHORT.repr(value)


def wrong(name: str, value: object, expected: object) -> LagunaError:
    return LagunaError(f"{name} is {shown(value)}, but must be {expected}.")


def as_model(model: type[Model], value: object, name: str = "") -> Model:
    """`name` is empty for a whole document."""
    try:
        return model.model_validate(as_object(value, name))
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join([name, *map(str, fault["loc"])]).removeprefix(".")
        found = None if fault["type"] == "missing" else fault["input"]
        raise LagunaError(f"{field} is {shown(found)}: {fault['msg']}.") from None


def as_object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise wrong(name, value, "an object")
    return value


def as_list(value: object, name: str, longest: int) -> list[Any]:
    if not isinstance(value, list):
        raise wrong(name, value, "a list")
    if len(value) > longest:
        raise LagunaError(f"{name} has {len(value)} entries, but may have at most {longest}.")
    return value


def as_number(value: object, name: str) -> float:
    number = _finite(value)
    if number is None:
        raise wrong(name, value, "a finite number")
    return number


def as_integer(value: object, name: str, low: int, high: int) -> int:
    number = _finite(value)
    if number is None or not number.is_integer() or not low <= number <= high:
        raise wrong(name, value, low if low == high else f"a whole number from {low} to {high}")
    return int(number)


def as_word(value: object) -> str | None:
    """A string without its letter case and padding; `None` for any other value."""
    return value.strip().lower() if isinstance(value, str) else None


def _is_true(value: object) -> bool:
    return value is True or as_word(value) == "true"


def _finite(value: object) -> float | None:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            number = float(value)
            return number if math.isfinite(number) else None
    return None


def _respelled(value: object) -> object:
    if (number := _finite(value)) is None:
        return value
    return int(number) if number.is_integer() else number


# Field types. They are strict once respelled, since pydantic would take `true` for 1.
Integer = Annotated[int, Field(strict=True), BeforeValidator(_respelled)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False), BeforeValidator(_respelled)]
Word = Annotated[str | None, BeforeValidator(as_word)]
Truth = Annotated[bool, BeforeValidator(_is_true)]
