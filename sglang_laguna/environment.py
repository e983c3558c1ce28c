"""Catches a mistyped setting, which would otherwise be ignored without a word."""

import os
from difflib import get_close_matches

_PREFIX = "LAGUNA_HYBRID_"
KNOWN_SETTINGS = (
    "ACTIVATIONS",
    "CACHE_DIR",
    "PORTABLE",
    "TAIL_DIR",
    "TIER",
    "TIER_MAP",
    "UP_SCALE",
)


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
