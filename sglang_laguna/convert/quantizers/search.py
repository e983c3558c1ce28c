"""The trellis search for tiles, on whichever device encodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from sglang_laguna.convert.quantizers import gpu_search as gpu
from sglang_laguna.convert.quantizers.cpu_search import compiled_search, cpu_search, find_compiler
from sglang_laguna.formats.encodings import Trellis

# From float32 `[tiles, 256]`, in ring order, to the int32 states whose values are nearest: 256 for
# each tile, or 128 if a state gives two weights.
TileSearch = Callable[[torch.Tensor, Trellis], torch.Tensor]


def require_search(device: torch.device) -> None:
    """Fail now if the search could not be compiled."""
    if device.type == "cuda":
        gpu.require_gpu_search(device)
    else:
        find_compiler()


def load_search(device: torch.device) -> TileSearch:
    return gpu.gpu_search if device.type == "cuda" else cpu_search


def prepare_search(device: torch.device, encodings: Iterable[Trellis]) -> None:
    """Compile now what the first search at each of these rates would."""
    if device.type == "cuda":
        gpu.build_gpu_search(device)
        return
    for encoding in encodings:
        compiled_search(encoding, "native")


def wave_size(device: torch.device) -> int:
    """How many tiles are searched at once, which takes as long when there are fewer."""
    return gpu.resident_tiles(device) if device.type == "cuda" else 1
