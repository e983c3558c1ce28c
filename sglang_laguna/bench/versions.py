"""The software that a figure was measured with."""

from __future__ import annotations

import platform
import subprocess
from contextlib import suppress
from importlib import metadata

_PACKAGES = ("torch", "triton", "sglang", "sglang-kernel", "exllamav3", "humming-kernels")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if driver := first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"):
        found["driver"] = driver
    return found


def first_line(*command: str) -> str | None:
    """What a program prints first, if it is there and succeeds."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.partition("\n")[0].strip() or None
