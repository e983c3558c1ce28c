"""Host memory, by its address."""

from __future__ import annotations

import ctypes
import weakref

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.ops.lone_libraries import lone_library
from sglang_laguna.units import GIB

LIBRARY = "offload"


def bytes_at(address: int, size: int) -> torch.Tensor:
    """A view of memory that something else keeps alive."""
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def host_bytes(size: int, device: torch.device) -> torch.Tensor:
    """New host memory, which the kernels of `device` can reach at its `data_ptr`."""
    if device.type != "cuda" or size == 0:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    library = lone_library(device, LIBRARY)
    with torch.cuda.device(device):
        address = library.allocate_pinned(size)
    if not address:
        raise LagunaError(f"CUDA could not pin another {size / GIB:.1f} GiB of host memory.")
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, library.free_pinned, address).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)
