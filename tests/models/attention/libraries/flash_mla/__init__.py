"""FlashMLA's sparse decoding, by the plain-torch version that SGLang has for sm_120."""

from .flash_mla_interface import FlashMLASchedMeta

fused_norm_rope_attn_rope_cast = None  # only sm_100 calls it


def get_mla_metadata():
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(**given):
    from sglang.kernels.ops.attention.flash_mla_sm120 import flash_mla_with_kvcache_sm120

    return flash_mla_with_kvcache_sm120(**given)
