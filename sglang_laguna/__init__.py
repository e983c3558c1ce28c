"""EXL3 and 4-bit-float mixture-of-experts layers for SGLang."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sglang_laguna.errors import LagunaError

if TYPE_CHECKING:
    from sglang_laguna.api import Workspace, hybrid_moe, load_layer, load_linear, packed_linear

__all__ = ["LagunaError", "Workspace", "hybrid_moe", "load_layer", "load_linear", "packed_linear"]


def __getattr__(name: str) -> Any:
    # SGLang imports every plugin in every process, so importing this one must cost nothing.
    if name == "__version__":
        return import_module("importlib.metadata").version("sglang-laguna")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module("sglang_laguna.api"), name)
    return value
