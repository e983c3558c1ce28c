"""The trellis search for tiles: ours on a CPU, exllamav3's on a GPU. Nothing else imports that."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Trellis

# From float32 `[tiles, 256]`, in ring order, to the int32 states whose values are nearest.
TileSearch = Callable[[torch.Tensor, Trellis], torch.Tensor]

# By rate, for Gaussian tiles: the share of their variance that the search leaves as error, and by
# how much the codebook's deviation should exceed theirs. High rates need room for outliers.
DISTORTION = {
    1: 0.274,
    2: 0.0691,
    3: 0.0176,
    4: 4.55e-3,
    5: 1.2e-3,
    6: 3.15e-4,
    7: 8.4e-5,
    8: 2.2e-5,
}
_HEADROOM = {1: 0.9, 2: 1.0, 3: 1.05, 4: 1.11, 5: 1.2, 6: 1.27, 7: 1.33, 8: 1.38}
# The CPU search's unit, in root mean squared errors. A finer one saturates; a coarser one rounds.
_UNIT = 0.27
_SOURCE = Path(__file__).with_name("viterbi.cc")
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fopenmp-simd")


@cache
def best_deviation(encoding: Trellis) -> float:
    """The standard deviation of the tiles that the search codes best."""
    return encoding.codebook.values().float().std().item() / _HEADROOM[int(encoding.bits)]


def unbiased_distortion(bits: int) -> float:
    """That of coded values that are scaled up until they no longer fall short on average."""
    return DISTORTION[bits] / (1 - DISTORTION[bits])


def require_search(device: torch.device) -> None:
    """Fail now if the search would, without the minutes that exllamav3's first import takes."""
    if device.type != "cuda":
        _compiler()
        return
    if find_spec("exllamav3") is None:
        raise LagunaError(
            "encoding on a GPU needs exllamav3: install this package's `convert` extra, "
            'or encode on the CPU with CUDA_VISIBLE_DEVICES=""'
        )
    if find_spec("exllamav3_ext") is None:
        _require_cuda_toolkit()


def load_search(device: torch.device) -> TileSearch:
    return _exllamav3_search() if device.type == "cuda" else cpu_search


def prepare_search(device: torch.device, encodings: Iterable[Trellis]) -> None:
    """Compile now what the first search at each of these rates would."""
    load_search(device)
    for encoding in encodings if device.type != "cuda" else ():
        _cpu_search(encoding, "native")


def wave_size(device: torch.device, encoding: Trellis) -> int:
    """How many tiles a GPU searches in one launch, which takes as long when it is not full."""
    if device.type != "cuda":
        return 1
    from exllamav3.ext import exllamav3_ext
    from exllamav3.modules.quant.exl3_lib.quantize import get_temp_buffers

    bits, name = int(encoding.bits), encoding.codebook.name
    number = ("3inst", "mcg", "mul1").index(name)
    resident = exllamav3_ext.quantize_tiles_scratch(
        device.index, bits, number == 1, number == 2, 256
    )
    return min(resident[1], len(get_temp_buffers(device, bits, 256, number)[1]))


def cpu_search(tiles: torch.Tensor, encoding: Trellis, machine: str = "native") -> torch.Tensor:
    """Uses as many threads as torch does."""
    library, handle = _cpu_search(encoding, machine)
    tiles, states = tiles.float().contiguous(), torch.empty(tiles.shape, dtype=torch.uint16)
    threads = max(1, min(torch.get_num_threads(), len(tiles)))
    library.search_tiles(
        handle, _address(tiles), _address(states), ctypes.c_int64(len(tiles)), threads
    )
    return states.int()


@cache
def _cpu_search(encoding: Trellis, machine: str) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    bits, values = int(encoding.bits), encoding.codebook.values().float()
    library = _build(bits, machine)
    unit = _UNIT * DISTORTION[bits] ** 0.5 * best_deviation(encoding)
    library.create_search.restype = ctypes.c_void_p
    return library, ctypes.c_void_p(library.create_search(_address(values), ctypes.c_float(unit)))


@cache
def _build(bits: int, machine: str) -> ctypes.CDLL:
    """It takes a second, so nothing is kept that another host's CPU could trip over."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"viterbi-{bits}.so")
        command = [_compiler(), *_FLAGS, f"-march={machine}", f"-DBITS={bits}", str(_SOURCE)]
        command += ["-shared", "-fPIC", "-pthread", "-o", str(library)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise LagunaError(f"{command[0]} could not build the search:\n{result.stderr[-2000:]}")
        return ctypes.CDLL(str(library))


def _address(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def _compiler() -> str:
    if compiler := shutil.which(os.environ.get("CXX") or "g++"):
        return compiler
    raise LagunaError("encoding on the CPU needs a C++ compiler: install g++, or set CXX")


def _require_cuda_toolkit() -> None:
    from torch.utils.cpp_extension import CUDA_HOME

    # torch builds exllamav3's extension, and does not look where pip puts CUDA.
    if CUDA_HOME is None or not Path(CUDA_HOME, "bin", "nvcc").exists():
        raise LagunaError(
            "exllamav3 builds its extension with a whole CUDA toolkit, and pip's is not enough: "
            "install one and set CUDA_HOME, install a prebuilt exllamav3 wheel, or encode on the "
            'CPU with CUDA_VISIBLE_DEVICES=""'
        )


def _exllamav3_search() -> TileSearch:
    # Its build calls ninja, which is not on PATH unless the virtual environment is active.
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([path, sysconfig.get_path("scripts")])
    try:
        from exllamav3.modules.quant.exl3_lib.quantize import quantize_tiles
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise LagunaError(
            f"exllamav3 did not load (its first import needs nvcc): {cause}"
        ) from error

    def search(tiles: torch.Tensor, encoding: Trellis) -> torch.Tensor:
        arguments = {"K": int(encoding.bits), encoding.codebook.name: True}
        return quantize_tiles(tiles, arguments)[1].int() & 0xFFFF

    return search
