"""The environment variables that choose among the kernels. They are read at each call."""

import os
from collections.abc import Iterable

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Encoding
from sglang_laguna.ops.quant_info import is_linear

PORTABLE_SETTING = "LAGUNA_HYBRID_PORTABLE"
ACTIVATIONS_SETTING = "LAGUNA_HYBRID_ACTIVATIONS"


def wants_portable() -> bool:
    setting = os.environ.get(PORTABLE_SETTING, "").lower()
    if setting not in ("", "0", "false", "1", "true"):
        raise LagunaError(f"{PORTABLE_SETTING} must be 0 or 1, not {setting!r}.")
    return setting in ("1", "true")


def wants_int8() -> bool:
    setting = os.environ.get(ACTIVATIONS_SETTING, "").strip().lower()
    if setting not in ("", "fp16", "int8"):
        raise LagunaError(f"{ACTIVATIONS_SETTING} must be fp16 or int8, not {setting!r}.")
    return setting == "int8"


def wants_int8_kernels(encodings: Iterable[Encoding], asked: bool = False) -> bool:
    """Whether a layer's library must have them. `build` and the server have to agree on this."""
    return (asked or wants_int8()) and any(map(is_linear, encodings))
