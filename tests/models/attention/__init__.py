"""Plain torch in the place of attention libraries, for a host that lacks them.

Each can be captured in a CUDA graph. None replaces a linear, a loader or a model class.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch

LIBRARIES = Path(__file__).with_name("libraries")
# SGLang's own switches to its torch paths, by the library that they avoid.
_SETTINGS = {
    "flash_mla": {
        "SGLANG_SM120_FLASHMLA_BACKEND": "torch",
        "SGLANG_OPT_FLASHMLA_SPARSE_PREFILL": "0",
    },
    "deep_gemm": {
        "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
        "SGLANG_OPT_DEEPGEMM_HC_PRENORM": "0",
        "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH": "1",
    },
    "tilelang": {
        "SGLANG_OPT_USE_TILELANG_MHC_PRE": "0",
        "SGLANG_OPT_USE_TILELANG_MHC_POST": "0",
        "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",
    },
}


def for_this_host(folder):
    """Links each library that is missing into `folder`, and returns the server's environment."""
    env = {"LAGUNA_PROBE_ATTENTION": "1"}
    for library in (name for name in _SETTINGS if not find_spec(name)):
        env |= _SETTINGS[library]
        if (LIBRARIES / library).exists():
            (folder / library).symlink_to(LIBRARIES / library)
    return env


def install():
    """In a server, for the libraries that cannot be imitated as a package."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if not find_spec("flash_attn"):
        backend = "sglang.srt.layers.attention.qwen_sparse_attn_backend"
        target = f"{backend}._resolve_flash_attn_varlen_func"
        HookRegistry.register(target, lambda: decode_packed_keys, HookType.REPLACE)
    if not find_spec("tilelang"):
        from sglang.kernels.ops.layernorm import mhc

        target = f"{mhc.__name__}.hc_split_sinkhorn"
        HookRegistry.register(target, mhc._hc_split_sinkhorn_triton, HookType.REPLACE)
        kernels = ModuleType("sglang.kernels.ops.attention.dsa.tilelang_kernel")
        kernels.tilelang_sparse_fwd = sparse_latent_attention
        sys.modules[kernels.__name__] = kernels


def decode_packed_keys(q, k, v, cu_seqlens_k, max_seqlen_k, softmax_scale, **_):
    """FlashAttention's `flash_attn_varlen_func`, for one query a sequence."""
    slots = cu_seqlens_k[: len(q), None] + torch.arange(max_seqlen_k, device=q.device)
    is_seen, group = slots < cu_seqlens_k[1 : len(q) + 1, None], q.shape[1] // k.shape[1]
    k, v = (it[slots.clamp(max=len(k) - 1)].repeat_interleave(group, 2).float() for it in (k, v))
    scores = softmax_scale * torch.einsum("rhd,rkhd->rhk", q.float(), k)
    # Unseen slots may hold anything, and a padded row sees none.
    weights = scores.masked_fill(~is_seen[:, None], -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("rhk,rkhd->rhd", weights, v.nan_to_num(0, 0, 0)).to(q.dtype)


def sparse_latent_attention(q, kv, indices, sm_scale, d_v):
    """Each query attends to the cache's rows that it lists. -1 lists none."""
    cache = kv.flatten(1).float().nan_to_num(0, 0, 0)
    slots = indices[:, 0].long()
    is_seen = torch.zeros(len(q), len(cache) + 1, dtype=torch.bool, device=q.device)
    is_seen.scatter_(1, slots.masked_fill((slots < 0) | (slots >= len(cache)), len(cache)), True)
    scores = (sm_scale * q.float() @ cache.T).masked_fill(~is_seen[:, None, :-1], -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ cache[:, :d_v]).to(q.dtype)[None]
