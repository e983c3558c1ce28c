"""Settings that several parts read, and a warning for one that is mistyped."""

import math
import os
from contextlib import suppress
from difflib import get_close_matches

from sglang_laguna.errors import LagunaError
from sglang_laguna.units import GIB

_PREFIX = "LAGUNA_HYBRID_"
HOST_SETTING = "LAGUNA_HYBRID_HOST_GIB"
LINEARS_SETTING = "LAGUNA_HYBRID_LINEARS"
KNOWN_SETTINGS = (
    "ACTIVATIONS",
    "CACHE_DIR",
    "HOST_GIB",
    "LINEARS",
    "PORTABLE",
    "TAIL_DIR",
    "TIER",
    "TIER_MAP",
    "UP_SCALE",
)


def wants_packed_linears() -> bool:
    setting = os.environ.get(LINEARS_SETTING, "").strip().lower()
    if setting not in ("", "packed", "decoded"):
        raise LagunaError(f"{LINEARS_SETTING} must be packed or decoded, not {setting!r}.")
    return setting != "decoded"


def host_limit_bytes() -> float:
    """The most that a rank may pin for offloaded experts."""
    setting = os.environ.get(HOST_SETTING, "").strip()
    with suppress(ValueError):
        if (gib := float(setting or math.inf)) > 0:
            return gib * GIB
    raise LagunaError(f"{HOST_SETTING} must be a number of GiB above 0, not {setting!r}.")


def unknown_settings() -> list[str]:
    """A warning for each variable that looks like one of ours and is not."""
    warnings = []
    for name in sorted(os.environ):
        rest = name.upper().removeprefix(_PREFIX)
        if name.upper().startswith(_PREFIX) and not (
            name == _PREFIX + rest and rest in KNOWN_SETTINGS
        ):
            (nearest,) = get_close_matches(rest, KNOWN_SETTINGS, n=1, cutoff=0)
            warnings.append(
                f"{name} is not a setting, and is ignored. The nearest is {_PREFIX}{nearest}."
            )
    return warnings
