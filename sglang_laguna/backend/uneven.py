"""Naming a layer that the ranks cannot share evenly: SGLang stops at a bare assertion.

Each model class chooses which ranks share which layer, by many flags. So the layer is found
where the class fails to build it, which is before any weight is read.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from sglang.srt.runtime_context import get_parallel

from sglang_laguna.errors import LagunaError

_DIVISION = re.compile(r"divisible|% \S*(tp|world)_size")


@contextmanager
def naming_uneven_shares(model_path: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError) as error:
        statement = traceback.extract_tb(error.__traceback__)[-1].line
        ranks, layer = get_parallel().tp_size, _layer_being_built(error)
        if ranks == 1 or not layer or not _DIVISION.search(f"{error} {statement}"):
            raise
        reason = f" ({str(error).strip()})" if str(error) else ""
        raise LagunaError(
            f"{model_path}: {layer} cannot be divided over {ranks} ranks{reason}: "
            "use a --tp-size that divides it."
        ) from error


def _layer_being_built(error: BaseException) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        given = frame.f_locals
        if frame.f_code.co_name == "__init__" and isinstance(given.get("self"), torch.nn.Module):
            name = given.get("prefix") or type(given["self"]).__name__
            widths = given.get("output_sizes")
            return f"{name}, with outputs {widths}," if widths else str(name)
    return None
