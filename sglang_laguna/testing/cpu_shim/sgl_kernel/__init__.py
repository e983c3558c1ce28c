"""Lets SGLang start on a host without a GPU.

The real `sgl_kernel` needs the CUDA driver to be imported, and SGLang imports it on the CPU too.
Every name exists here, and raises if it is called.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def unavailable(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"sgl_kernel.{name} needs a GPU")

    return unavailable
