"""Which linear layers outside the routed experts a server runs from their trellises.

SGLang only multiplies by the modules listed here. It reads the values of others, such as MLA's
`kv_b_proj`, DeepSeek-V4's `wo_a` and compressors, and the `nn.Linear` that joins an MTP layer's
inputs. Those are decoded, as is any that is not listed: a module is safe to add once every use of
its `.weight` in SGLang has been read.
"""

from __future__ import annotations

import re
from itertools import product

from sglang_laguna.models.family import QKV
from sglang_laguna.models.spec import ModelSpec

HEAD = "lm_head"
_OWN_NAMES = (
    *("q_proj", "o_proj", "g_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "out_proj"),
    *("wq_a", "wkv", "wq_b", "wo_b", "e_proj", "h_proj", "main_proj"),
    *("index_o_proj", "index_qk_proj", "key_proj", "value_proj"),
    *("in_proj", "up_proj", "fc1_latent_proj", "fc2_latent_proj"),
)
_IN_TOWER = "visual."
_TOWERS_OWN_NAMES = ("linear_fc1", "linear_fc2", "down_proj", "o_proj")
_IN_TOWERS = {
    "qkv_proj": ("qkv", "in_proj", *QKV),
    "proj": ("proj", "out_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fc1": ("c_fc",),
    "fc2": ("c_proj",),
}
# By the last word of a module's name in SGLang, those of the stored matrices that it may hold.
STORED_IN: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in _OWN_NAMES},
    HEAD: (HEAD, "head"),
    "qkv_proj": (*QKV, "qkv_proj"),
    "fused_qkvbfg_a_proj": (*QKV, "qkv_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "wqkv_a": ("wq_a", "wkv"),
    "index_qkv_proj": ("index_q_proj", "index_k_proj", "index_v_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z", "in_proj_qkvz"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "down_proj": ("down_proj", "w2"),
    **{_IN_TOWER + name: (_IN_TOWER + name,) for name in _TOWERS_OWN_NAMES},
    **{
        _IN_TOWER + name: tuple(_IN_TOWER + it for it in stored)
        for name, stored in _IN_TOWERS.items()
    },
}
_STORED = frozenset().union(*STORED_IN.values())
# The vision towers of Qwen, GLM and MiMo; of Gemma; and of Step.
_TOWER = re.compile(
    r"\bvisual\.(blocks\.|.*linear_fc)|\bvision_tower\.encoder\.layers\.|\.resblocks\."
)
# MiMo-V2's audio encoder names each of its attention modules just `attn`.
_READ_INSIDE = re.compile(r"compressor|vis(ual|ion)|audio|speech|projector|merge|aligner|^attn\.")
_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]{1,9})\.")
# A layer's attention has matrices of these names too.
_NAMESAKE = re.compile(r"\b(indexer\.wq_b|engram\.wkv)$")

Place = tuple[int, str]  # a layer's number, and which of its matrices
_ANY_MTP_LAYER = -1  # each class numbers them in its own way


def last_word(module: str) -> str:
    """Gemma's tower wraps each of its matrices in a module."""
    return module.removesuffix(".linear").rpartition(".")[2]


def kind_of(module: str) -> str | None:
    """What `STORED_IN` would call a module, stored or SGLang's."""
    if _TOWER.search(module):
        return _IN_TOWER + last_word(module)
    return None if _READ_INSIDE.search(module) else last_word(module)


def must_decode(module: str) -> bool:
    """Whether a server holds the stored matrix of this name in 16 bits, whatever its settings."""
    return kind_of(module) not in _STORED


def may_hold(module: str) -> tuple[str, ...]:
    """The kinds of packed matrices that SGLang's module of this name could be given."""
    return STORED_IN.get(kind_of(module) or "", ())


def stored_place(spec: ModelSpec, module: str) -> Place | None:
    """Of a matrix in a layer, if it may stay packed."""
    layer = _ANY_MTP_LAYER if spec.is_draft(module) else spec.layer_of(module)
    if layer is None or must_decode(module) or last_word(module) in STORED_IN[HEAD]:
        return None
    return layer, match[1] if (match := _NAMESAKE.search(module)) else last_word(module)


def places_in(module: str, mtp: bool = False) -> set[Place]:
    """Those that SGLang's module could hold, whatever its class calls the blocks in between."""
    names = match.groups() if (match := _NAMESAKE.search(module)) else may_hold(module)
    layers = [_ANY_MTP_LAYER] if mtp else map(int, _LAYER.findall(module))
    return set(product(layers, names))
