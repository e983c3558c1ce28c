"""FlashMLA's sparse decoding, by the plain-torch version that SGLang has for sm_120."""

from torch.nn.functional import pad

from .flash_mla_interface import FlashMLASchedMeta

fused_norm_rope_attn_rope_cast = None  # only sm_100 calls it


def get_mla_metadata():
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(**given):
    from sglang.kernels.ops.attention.flash_mla_sm120 import flash_mla_with_kvcache_sm120

    if (sinks := given.get("attn_sink")) is not None:  # DSpark pads only its queries to 64 heads
        given["attn_sink"] = pad(sinks, (0, given["q"].shape[2] - len(sinks)))
    return flash_mla_with_kvcache_sm120(**given)
