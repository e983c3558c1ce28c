"""Loads the libraries that are the same for every checkpoint."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from sglang_laguna.ops.cuda import card_arch


@cache
def lone_library(device: torch.device, folder: str) -> Any:
    """The kernels of one of `jit.LONE_FOLDERS`, built first if the cache lacks them."""
    # Imported here, so that the CPU path works without it.
    import tvm_ffi

    from sglang_laguna.ops import jit

    return tvm_ffi.load_module(str(jit.library_for(jit.lone_target(card_arch(device), folder))))
