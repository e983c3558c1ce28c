"""Sparse attention that SGLang would choose, though the card cannot run it.

The server would find that out only in its first forward pass, after the download and the load.
"""

from __future__ import annotations

from typing import Any

from sglang_laguna.errors import LagunaError

_HOPPER, _WORKSTATION_BLACKWELL = 90, 120
_DSA = ("glm5_next", "glm_moe_dsa", "deepseek_v32")
_DSV4 = ("deepseek_v4", "deepseek_v41")
# Built for sm_90 or sm_100 alone. SGLang's defaults are among them.
_DATA_CENTRE_ONLY = ("trtllm", "fa3", "flashmla_sparse", "flashmla_kv", "flashmla_auto")
# With a 16-bit cache, GLM-5.3-Flash's TileLang kernel needs more shared memory than sm_120 has.
TILELANG_FLAGS = (
    "--dsa-prefill-backend tilelang --dsa-decode-backend tilelang --kv-cache-dtype fp8_e4m3"
)


def runs_all_attention(arch: int) -> bool:
    return _HOPPER <= arch < _WORKSTATION_BLACKWELL


def check_attention(model_type: str, arch: int, arguments: Any) -> None:
    """`arguments` has the fields of `ServerArgs`, before SGLang has filled in its defaults."""
    if runs_all_attention(arch) or model_type not in (*_DSA, *_DSV4):
        return
    chosen = arguments.dsa_prefill_backend, arguments.dsa_decode_backend
    is_usable = all(backend not in (None, *_DATA_CENTRE_ONLY) for backend in chosen)
    if arch < _HOPPER and not (model_type in _DSA and is_usable):
        raise LagunaError(
            f"SGLang's sparse attention for {model_type} needs FlashMLA and DeepGEMM, which do not "
            f"run on sm_{arch}: serve this model on sm_90 or newer."
        )
    # For GLM-5 alone, SGLang has a default of its own there, if the cache is FP8.
    has_default = model_type == "glm_moe_dsa" and arguments.kv_cache_dtype in ("auto", "fp8_e4m3")
    if model_type in _DSA and not (is_usable or has_default):
        remedy = "--kv-cache-dtype fp8_e4m3" if model_type == "glm_moe_dsa" else TILELANG_FLAGS
        raise LagunaError(
            f"SGLang would run the sparse attention of {model_type} on a backend that has no "
            f"kernels for sm_{arch}: use {remedy}."
        )
