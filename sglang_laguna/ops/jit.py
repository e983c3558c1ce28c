"""Builds `kernels/` with nvcc into a cached shared library."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import tvm_ffi
from tvm_ffi import libinfo

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats import mxfp4, nvfp4
from sglang_laguna.formats.encodings import ENCODINGS, NVFP4, Encoding, Trellis
from sglang_laguna.ops.manifest import Manifest, is_whole
from sglang_laguna.ops.quant_info import CODEC_NUMBERS, is_linear
from sglang_laguna.ops.settings import ACTIVATIONS_SETTING, wants_int8_kernels
from sglang_laguna.ops.toolkit import check_arch, find_nvcc, nvcc_version, run_nvcc, toolkit_root
from sglang_laguna.storage.caches import CACHE_SETTING, cache_folder

HOPPER = 90
CODECS_HEADER = "built_codecs.cuh"
# Each is a library of its own, which is the same for every checkpoint.
LONE_FOLDERS = ("offload", "search", "tables")
_MOST_SHOWN = 8  # libraries, in a message
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package; a checkout, beside it.
SOURCES = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


@dataclass(frozen=True)
class Target:
    arch: int  # 90 for sm_90
    encodings: frozenset[Encoding]
    int8: bool = False
    linears: bool = False  # the linear layers' kernels, in place of the experts'
    alone: str | None = None  # or those of this folder, one of `LONE_FOLDERS`

    def __str__(self) -> str:
        contents = ", ".join([*sorted(map(str, self.encodings)), *["int8"] * self.int8])
        contents = f"linears: {contents}" if self.linears else self.alone or contents
        return f"sm_{self.arch} ({contents})" if contents else f"sm_{self.arch}"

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
        if folder := "linear" if self.linears else self.alone:
            paths = [path for path in paths if path.parent.name == folder]
        else:
            paths = [path for path in paths if path.parent.name not in ("linear", *LONE_FOLDERS)]
        paths.sort(key=lambda path: ("tall" not in path.name, path.parent.name != "gemm"))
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


def targets_for(arch: int, layers: Sequence[frozenset[Encoding]]) -> list[Target]:
    """The libraries that a server loads, under today's settings, for layers of these encodings."""
    encodings = frozenset().union(*layers)
    return [Target(arch, encodings, int8) for int8 in sorted(set(map(wants_int8_kernels, layers)))]


def linear_targets(arch: int, encodings: Iterable[Encoding]) -> list[Target]:
    """The same for packed linears of these encodings."""
    found = frozenset(encodings)
    return [Target(arch, found, linears=True)] if found else []


def lone_target(arch: int, folder: str) -> Target:
    return Target(arch, frozenset(), alone=folder)


def library_for(target: Target) -> Path:
    """The built library, compiled first if the cache lacks it."""
    library, nvcc = _locate(target)
    if nvcc is None:
        return library
    try:
        # The lock dies with its process, and the library appears only when it is whole.
        with library.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_whole(library):
                _build(nvcc, target, library)
    except OSError as error:
        raise LagunaError(_cannot_write(error)) from error
    return library


def require_library(target: Target) -> None:
    """Refuse at once a library that is not in the cache and cannot be built."""
    _locate(target)


def require_compiler(arch: int) -> None:
    """The same, while only the card is known."""
    check_arch(arch)
    if not _libraries(f"sm{arch}-*-nvcc*.so"):
        try:
            find_nvcc(arch)
        except LagunaError as error:
            raise _miss(Target(arch, frozenset()), str(error)) from None


def _locate(target: Target) -> tuple[Path, Path | None]:
    """The library to load, and the nvcc that must build it first, if one must."""
    folder = cache_folder()
    try:
        nvcc = find_nvcc(target.arch)
        library = folder / f"{_stem(target)}-nvcc{'.'.join(map(str, nvcc_version(nvcc)))}.so"
        if is_whole(library):
            return library, None
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return library, nvcc
    except LagunaError as error:
        obstacle = str(error)
    except OSError as error:
        obstacle = _cannot_write(error)
    # Where nothing can be built, any nvcc's library will do, and so will one with more in it.
    same = reversed(_libraries(f"{_stem(target)}-nvcc*.so"))
    wider = (library for library in _libraries("sm*.so") if not _faults(library, target))
    for library in chain(same, wider):
        if is_whole(library):
            return library, None
    raise _miss(target, obstacle)


def _libraries(pattern: str) -> list[Path]:
    folder = cache_folder()
    return sorted(folder.glob(pattern)) if os.access(folder, os.R_OK | os.X_OK) else []


def _faults(library: Path, wanted: Target) -> list[str]:
    """Why a library in the cache cannot stand for the wanted one."""
    if not os.access(library, os.R_OK):
        return ["this user may not read it"]
    if (manifest := Manifest.read(library)) is None:
        return ["no manifest says what it holds"]
    if not is_whole(library):
        return ["it is damaged"]
    faults = manifest.differences(_manifest(wanted))
    # The digest decides. The manifest's versions only explain it.
    known = frozenset(ENCODINGS[name] for name in manifest.encodings if name in ENCODINGS)
    held = Target(manifest.arch, known, manifest.int8, manifest.linears, manifest.alone)
    if not library.name.startswith(_stem(held)):
        faults += manifest.other_tools(_manifest(wanted))
    return faults


def _miss(wanted: Target, obstacle: str) -> LagunaError:
    folder = cache_folder()
    faults = {library.name: _faults(library, wanted) for library in _libraries("sm*.so")}
    nearest = sorted(faults, key=lambda name: len(faults[name]))[:_MOST_SHOWN]
    lines = [f"  {name}: {'; '.join(faults[name])}" for name in nearest]
    if left := len(faults) - len(nearest):
        lines.append(f"  and {left} more")
    if os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK):
        held = f"This user may not read {folder}."
    else:
        held = "\n".join([f"{folder} holds:", *lines]) if lines else f"{folder} holds none."
    setting = f"{ACTIVATIONS_SETTING}=int8 " * wanted.int8
    return LagunaError(
        f"The kernels for {wanted} are not built. {held}\n{obstacle}\n"
        f"Or run `{setting}sglang-laguna build MODEL --arch {wanted.arch}` on a host with nvcc, "
        f"and set {CACHE_SETTING} to a copy of its cache."
    )


def _cannot_write(error: OSError) -> str:
    return (
        f"Cannot build the kernels in {cache_folder()} ({error.strerror}): "
        f"set {CACHE_SETTING} to a writable folder."
    )


def _manifest(target: Target) -> Manifest:
    encodings = sorted(map(str, target.encodings))
    return Manifest.here(target.arch, encodings, target.int8, target.linears, target.alone)


def _stem(target: Target) -> str:
    return f"sm{target.arch}-{_digest(target)}"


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
        whole = Path(folder, "whole.so")
        _manifest(target).write(library, whole)
        os.replace(whole, library)


def _digest(target: Target) -> str:
    tools = tvm_ffi.__version__, os.uname().machine
    facts = target.flags, target.codecs_header, target.linears, target.alone, tools
    digest = hashlib.sha256(repr(facts).encode())
    for path in sorted(SOURCES.rglob("*.*")):
        if path.suffix in (".cu", ".cuh", ".cc", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
