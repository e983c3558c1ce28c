"""What a result was measured with, and where it is kept."""

from __future__ import annotations

import json
import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
_PACKAGES = ("torch", "triton", "sglang", "sglang-kernel", "exllamav3", "humming-kernels")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if driver := _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"):
        found["driver"] = driver
    return found


def current_commit(checkout: Path = Path(__file__).parent) -> str | None:
    describe = ("describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")
    return _first_line("git", "-C", str(checkout), *describe)


def file_stem(card: str) -> str:
    """`NVIDIA H100 80GB HBM3` becomes `h100-80gb-hbm3`."""
    return "-".join(word for word in re.findall(r"[a-z0-9]+", card.lower()) if word != "nvidia")


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Replace `path` atomically, so that a killed run leaves a whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(value, indent=1) + "\n")
    partial.replace(path)


def _first_line(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.partition("\n")[0].strip() or None
