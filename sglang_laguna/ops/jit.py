"""Builds `kernels/` with nvcc into a cached shared library."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tvm_ffi
from tvm_ffi import libinfo

from sglang_laguna.errors import LagunaError

CACHE_SETTING = "LAGUNA_HYBRID_CACHE_DIR"
HOPPER = 90
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package; a checkout, beside it.
SOURCES = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


@dataclass(frozen=True)
class Target:
    arch: int  # 90 for sm_90
    bits: int
    bfloat16: bool

    @property
    def defines(self) -> list[str]:
        return [f"-DLAGUNA_{name.upper()}={int(value)}" for name, value in vars(self).items()]

    @property
    def flags(self) -> list[str]:
        arch = "90a" if self.arch == HOPPER else self.arch
        generate = f"-gencode=arch=compute_{arch},code=sm_{arch}"
        return [
            "-std=c++17",
            "-O3",
            "-ftz=true",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            generate,
            *self.defines,
        ]

    @property
    def sources(self) -> list[Path]:
        paths = sorted([*SOURCES.glob("*.cu"), *SOURCES.glob("*.cc")])
        return [path for path in paths if self.arch == HOPPER or "hopper" not in path.name]


def library_for(target: Target) -> Path:
    """The built library, compiled first if the cache lacks it."""
    library = _cache_folder() / f"sm{target.arch}-{target.bits}bit-{_digest(target)}.so"
    if library.exists():
        return library
    nvcc = find_nvcc()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The lock dies with its process, and the library appears only when it is whole.
        with library.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _build(nvcc, target, library)
    except OSError as error:
        raise LagunaError(
            f"Cannot build the kernels in {library.parent} ({error.strerror}): "
            f"set {CACHE_SETTING} to a writable folder."
        ) from error
    return library


def find_nvcc() -> Path:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [f"{home}/bin" for home in homes if home]
    folders += [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    folders += map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/bin"))
    if nvcc := shutil.which("nvcc", path=os.pathsep.join(folders)):
        return Path(nvcc)
    raise LagunaError(
        "nvcc was not found: install the CUDA toolkit (12.8 or later) and g++, "
        "and put nvcc on PATH or set CUDA_HOME."
    )


def toolkit_root(nvcc: Path) -> Path:
    """As nvcc itself reports it, since the one on PATH may be a wrapper."""
    steps = _run([nvcc, "--dryrun", "-c", "-x", "cu", os.devnull])
    top = re.search(r" TOP=(.+)", steps)
    return Path(top[1]) if top else nvcc.parents[1]


def include_flags() -> list[str]:
    folders = (SOURCES, libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    return [f"-I{folder}" for folder in folders]


def _build(nvcc: Path, target: Target, library: Path) -> None:
    prefix = f"{library.stem}.build-"
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as folder:

        def compile_one(source: Path) -> str:
            output = f"{source.stem}.o"
            _run([nvcc, *target.flags, *include_flags(), "-c", source, "-o", output], folder)
            return output

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            # The product kernels take longest, so they start first.
            ordered = sorted(target.sources, key=lambda path: "product" not in path.name)
            objects = list(pool.map(compile_one, ordered))
        # pip's toolkit keeps its libraries where its own nvcc does not look.
        folders = (Path(libinfo.find_libtvm_ffi()).parent, toolkit_root(nvcc) / "lib")
        libraries = [*(f"-L{path}" for path in folders), "-ltvm_ffi"]
        _run([nvcc, *target.flags, "-shared", *objects, *libraries, "-o", "whole.so"], folder)
        os.replace(Path(folder, "whole.so"), library)


def _run(command: list[str | Path], folder: str | None = None) -> str:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    output = (result.stdout + result.stderr).strip()
    if result.returncode != 0:
        raise LagunaError(f"{command[0]} could not build the kernels:\n{output[-4000:]}")
    return output


def _cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(CACHE_SETTING) or f"{caches}/sglang-laguna").expanduser().absolute()


def _digest(target: Target) -> str:
    digest = hashlib.sha256(repr((target.flags, tvm_ffi.__version__, os.uname().machine)).encode())
    for path in sorted(SOURCES.rglob("*.*")):
        if path.suffix in (".cu", ".cuh", ".cc", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
