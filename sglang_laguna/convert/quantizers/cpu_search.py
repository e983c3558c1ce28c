"""The trellis search on a CPU: building `viterbi.cc` for an encoding, and calling it."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from sglang_laguna.convert.quantizers.distortion import best_deviation, distortion
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Trellis

# The search's unit, in root mean squared errors. A finer one saturates; a coarser one rounds.
_UNIT = 0.27
_SOURCE = Path(__file__).with_name("viterbi.cc")
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fopenmp-simd")


def cpu_search(tiles: torch.Tensor, encoding: Trellis, machine: str = "native") -> torch.Tensor:
    """Uses as many threads as torch does."""
    library, handle = compiled_search(encoding, machine)
    tiles, steps = tiles.float().contiguous(), tiles.shape[1] // encoding.codebook.weights_a_state
    states = torch.empty(len(tiles), steps, dtype=torch.uint16)
    threads = max(1, min(torch.get_num_threads(), len(tiles)))
    library.search_tiles(
        handle, _address(tiles), _address(states), ctypes.c_int64(len(tiles)), threads
    )
    return states.int()


@cache
def compiled_search(encoding: Trellis, machine: str) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    unit = _UNIT * distortion(encoding) ** 0.5 * best_deviation(encoding)
    values = encoding.codebook.values().float()
    library = _build(int(2 * encoding.bits), encoding.codebook.weights_a_state, machine)
    library.create_search.restype = ctypes.c_void_p
    return library, ctypes.c_void_p(library.create_search(_address(values), ctypes.c_float(unit)))


def find_compiler() -> str:
    if compiler := shutil.which(os.environ.get("CXX") or "g++"):
        return compiler
    raise LagunaError("encoding on the CPU needs a C++ compiler: install g++, or set CXX")


@cache
def _build(half_bits: int, weights: int, machine: str) -> ctypes.CDLL:
    """It takes a second, so nothing is kept that another host's CPU could trip over."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"viterbi-{half_bits}-{weights}.so")
        command = [find_compiler(), *_FLAGS, f"-march={machine}", str(_SOURCE)]
        command += [f"-DHALF_BITS={half_bits}", f"-DWEIGHTS={weights}"]
        command += ["-shared", "-fPIC", "-pthread", "-o", str(library)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise LagunaError(f"{command[0]} could not build the search:\n{result.stderr[-2000:]}")
        return ctypes.CDLL(str(library))


def _address(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())
