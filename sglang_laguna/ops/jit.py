"""Builds `kernels/` with nvcc into a cached shared library."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tvm_ffi
from tvm_ffi import libinfo

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats import mxfp4, nvfp4
from sglang_laguna.formats.encodings import NVFP4, Encoding, Trellis
from sglang_laguna.ops.quant_info import CODEC_NUMBERS, is_linear
from sglang_laguna.ops.toolkit import check_arch, find_nvcc, nvcc_version, run_nvcc, toolkit_root

CACHE_SETTING = "LAGUNA_HYBRID_CACHE_DIR"
HOPPER = 90
CODECS_HEADER = "built_codecs.cuh"
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package; a checkout, beside it.
SOURCES = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


@dataclass(frozen=True)
class Target:
    arch: int  # 90 for sm_90
    encodings: frozenset[Encoding]
    int8: bool = False

    @property
    def defines(self) -> list[str]:
        return [f"-DLAGUNA_ARCH={self.arch}", f"-DLAGUNA_INT8={int(self.int8)}"]

    @property
    def flags(self) -> list[str]:
        arch = "90a" if self.arch == HOPPER else self.arch
        generate = f"-gencode=arch=compute_{arch},code=sm_{arch}"
        host = "-Xcompiler=-fPIC,-fvisibility=hidden"
        return ["-std=c++17", "-O3", "-ftz=true", host, generate, *self.defines]

    @property
    def sources(self) -> list[Path]:
        """Those that take longest come first."""
        paths = sorted([*SOURCES.glob("*/*.cu"), *SOURCES.glob("*/*.cc")])
        paths.sort(key=lambda path: (path.parent.name != "gemm", "tall" not in path.name))
        absent = ["hopper"] * (self.arch != HOPPER) + ["int8"] * (not self.int8)
        return [path for path in paths if not any(word in path.name for word in absent)]

    @property
    def codecs_header(self) -> str:
        """What `kernels/codecs/dispatch.cuh` includes."""
        ordered = sorted(self.encodings, key=CODEC_NUMBERS.__getitem__)
        tail = [encoding for encoding in ordered if isinstance(encoding, Trellis)]
        hot = [encoding for encoding in ordered if encoding not in tail]
        names = sorted({encoding.codebook.name for encoding in tail})
        lines = [f'#include "codecs/codebook_{name}.cuh"' for name in names]
        linear = [encoding for encoding in tail if is_linear(encoding)]
        lists: dict[str, Sequence[Encoding]] = {
            "Hot": hot,
            "Tail": tail,
            "Linear": linear,
            "All": ordered,
        }
        for tier, encodings in lists.items():
            entries = (f"Numbered<{CODEC_NUMBERS[each]}, {_codec(each)}>" for each in encodings)
            lines += [
                f"namespace laguna {{ using {tier}Codecs = CodecList<{', '.join(entries)}>; }}"
            ]
        return "\n".join([*lines, ""])


def library_for(target: Target) -> Path:
    """The built library, compiled first if the cache lacks it."""
    stem = f"sm{target.arch}-{_digest(target)}"
    try:
        nvcc = find_nvcc(target.arch)
    except LagunaError:
        # A host without a compiler takes what any other built.
        for library in sorted(_cache_folder().glob(f"{stem}-nvcc*.so"), reverse=True):
            return library
        raise
    library = _cache_folder() / f"{stem}-nvcc{'.'.join(map(str, nvcc_version(nvcc)))}.so"
    if library.exists():
        return library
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


def require_compiler(arch: int) -> None:
    """Refuse at once a card that nothing could be built for, unless something already was."""
    check_arch(arch)
    if not any(_cache_folder().glob(f"sm{arch}-*-nvcc*.so")):
        find_nvcc(arch)


def include_flags() -> list[str]:
    folders = (SOURCES, libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    return [f"-I{folder}" for folder in folders]


def _codec(encoding: Encoding) -> str:
    if isinstance(encoding, Trellis):
        codebook = f"codebook_{encoding.codebook.name}::Codebook"
        return f"TrellisCodec<{codebook}, {int(2 * encoding.bits)}>"
    return f"Fp4Codec<{nvfp4.GROUP if encoding == NVFP4 else mxfp4.GROUP}>"


def _build(nvcc: Path, target: Target, library: Path) -> None:
    prefix = f"{library.stem}.build-"
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as folder:
        Path(folder, CODECS_HEADER).write_text(target.codecs_header)

        def compile_one(source: Path) -> str:
            output = f"{source.stem}.o"
            includes = ["-I.", *include_flags()]
            run_nvcc([nvcc, *target.flags, *includes, "-c", source, "-o", output], folder)
            return output

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_one, target.sources))
        # pip's toolkit keeps its libraries where its own nvcc does not look.
        folders = (Path(libinfo.find_libtvm_ffi()).parent, toolkit_root(nvcc) / "lib")
        libraries = [*(f"-L{path}" for path in folders), "-ltvm_ffi"]
        run_nvcc([nvcc, *target.flags, "-shared", *objects, *libraries, "-o", "whole.so"], folder)
        os.replace(Path(folder, "whole.so"), library)


def _cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(CACHE_SETTING) or f"{caches}/sglang-laguna").expanduser().absolute()


def _digest(target: Target) -> str:
    facts = (target.flags, target.codecs_header, tvm_ffi.__version__, os.uname().machine)
    digest = hashlib.sha256(repr(facts).encode())
    for path in sorted(SOURCES.rglob("*.*")):
        if path.suffix in (".cu", ".cuh", ".cc", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
