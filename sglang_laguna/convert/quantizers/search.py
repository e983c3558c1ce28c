"""The trellis search for tiles: ours on a CPU, exllamav3's on a GPU. Nothing else imports that."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

import torch

from sglang_laguna.convert.quantizers.cpu_search import compiled_search, cpu_search, find_compiler
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Trellis

# From float32 `[tiles, 256]`, in ring order, to the int32 states whose values are nearest: 256 for
# each tile, or 128 if a state gives two weights.
TileSearch = Callable[[torch.Tensor, Trellis], torch.Tensor]


def require_search(device: torch.device) -> None:
    """Fail now if the search would, without the minutes that exllamav3's first import takes."""
    if device.type != "cuda":
        find_compiler()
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
        compiled_search(encoding, "native")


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
