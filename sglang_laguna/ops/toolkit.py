"""Finds an nvcc that knows the card, and runs it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from sglang_laguna.errors import LagunaError

_OLDEST_RELEASE = (12, 8)


def check_arch(arch: int, card: str = "The card") -> None:
    if arch < 80:
        raise LagunaError(f"{card} is sm_{arch}, and the kernels need sm_80 or later.")


def find_nvcc(arch: int = 80) -> Path:
    """The first one that can build for this card: by CUDA_HOME, on PATH, or from pip."""
    passed_over = []
    for nvcc in _candidates():
        if not (fault := _fault(nvcc, arch)):
            return nvcc
        passed_over.append(f"{nvcc} {fault}")
    found = f"No nvcc can build for sm_{arch} ({'; '.join(passed_over)})" if passed_over else None
    raise LagunaError(
        f"{found or 'nvcc was not found'}: install the CUDA toolkit (12.8 or later, and one that "
        "knows the card) and g++, and put nvcc on PATH or set CUDA_HOME."
    )


def nvcc_version(nvcc: Path) -> tuple[int, ...]:
    numbers = re.search(r", V(\d+)\.(\d+)\.(\d+)", run_nvcc([nvcc, "--version"]))
    return tuple(map(int, numbers.groups())) if numbers else (0, 0, 0)


def toolkit_root(nvcc: Path) -> Path:
    """As nvcc itself reports it, since the one on PATH may be a wrapper."""
    steps = run_nvcc([nvcc, "--dryrun", "-c", "-x", "cu", os.devnull])
    top = re.search(r" TOP=(.+)", steps)
    return Path(top[1]) if top else nvcc.parents[1]


def run_nvcc(command: list[str | Path], folder: str | None = None) -> str:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    output = (result.stdout + result.stderr).strip()
    if result.returncode != 0:
        raise LagunaError(f"{command[0]} could not build the kernels:\n{output[-4000:]}")
    return output


def _candidates() -> list[Path]:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [f"{home}/bin" for home in homes if home]
    folders += [*os.get_exec_path(), "/usr/local/cuda/bin"]
    folders += map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/bin"))
    found = (shutil.which("nvcc", path=folder) for folder in folders)
    return [Path(nvcc) for nvcc in dict.fromkeys(found) if nvcc]


def _fault(nvcc: Path, arch: int) -> str | None:
    try:
        version = nvcc_version(nvcc)
        release = f"is {version[0]}.{version[1]}"
        if version < _OLDEST_RELEASE:
            return release
        known = run_nvcc([nvcc, "--list-gpu-arch"]).split()
    except (LagunaError, OSError):
        return "does not run"
    if f"compute_{arch}" not in known:
        return f"{release}, which does not know the card"
    try:
        toolkit_root(nvcc)  # which tries the host's compiler
    except LagunaError:
        return "finds no g++ that runs"
    return None
