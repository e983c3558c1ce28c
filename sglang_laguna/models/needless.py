"""The rules by which a stored tensor may go unread, or a parameter of SGLang's unloaded.

Each family adds its own; a draft of no known family has no `spec`. Anything that no rule covers
stops the server.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from sglang_laguna.models.spec import ModelSpec

# Rotary tables, which SGLang computes from the config.
_NEVER_NEEDED = re.compile(r"rotary\w*\.(original_)?(inv_freq|cos_cached|sin_cached)$")
_MAY_BE_UNREAD = (
    # These serve only to quantize activations or the KV cache, which a server need not do.
    r"[._](input|input_global|activation)_scale(_inv)?$",
    r"\.(self_)?attn\.(\w+\.)?((q|k|v|kv|prob)_scale|[qkv]_zero_point)$",
    # compressed-tensors' note of a size that config.json gives too.
    r"\.weight_shape$",
)
_PRESET = (
    # Without them, an FP8 KV cache is unscaled.
    r"\.[kv]_scale$",
    # Notes and indices beside 4-bit integer weights.
    r"[._](weight_shape|g_idx_sort_indices)$|\.w\d+_(weight_)?g_idx$",
    # N-gram tables, whose memory may be shared or a file. They are checked by name.
    r"\.engram\.embed\.|\.ngram_embedding\.",
)
_HEAD = re.compile(r"(^|\.)(lm_)?head\.")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed|tok_emb)\.|^(backbone|model)\.embeddings\.")
_TOWER = re.compile(
    r"^(model\.)?(visual|vision\w*|aligner|\w+_projector|patch_merge_mlp|audio\w*|embed_vision"
    r"|embed_audio|speech_embeddings|input_local_transformer|projection)\.|^image_\w+$|_bias_vl$"
)
_LAYER = re.compile(r"(^|\.)layers\.\d+\.")


def is_in_tower(name: str) -> bool:
    """Whether a tensor or a parameter serves images or sound."""
    return _TOWER.search(name) is not None


def is_never_built(spec: ModelSpec, name: str) -> bool:
    """A family that is served as another has no towers there."""
    return spec.family.served_as is not None and is_in_tower(name)


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None and "markov_head" not in name


def is_embedding(name: str) -> bool:
    return _EMBEDDING.search(name) is not None and not re.search("markov_head|engram", name)


def is_borrowed(name: str) -> bool:
    """An MTP model gets these from its target."""
    return is_head(name) or is_embedding(name)


def stage_of(name: str) -> Literal["first", "last"] | None:
    """The pipeline stage that needs something outside the layers."""
    if is_in_tower(name) or is_embedding(name):
        return "first"
    return None if _LAYER.search(name) else "last"


def is_never_needed(name: str) -> bool:
    return _NEVER_NEEDED.search(name) is not None


def may_be_unread(spec: ModelSpec | None, name: str) -> bool:
    """Whether the answers are right without this stored tensor, if SGLang has no place for it."""
    if spec is None:
        return _matches(_MAY_BE_UNREAD, name)
    if spec.is_draft(name):
        if is_borrowed(name):
            return True
    elif is_head(name) and spec.ties_head:
        return True
    patterns = (*_MAY_BE_UNREAD, *spec.family.needless(spec.text_config))
    # A rank takes only the parts of a table that hold its own rows.
    return _matches(patterns, name) or name in spec.table_tensors


def is_needless(spec: ModelSpec, name: str) -> bool:
    return is_never_needed(name) or may_be_unread(spec, name)


def optional_module(spec: ModelSpec | None, name: str) -> str | None:
    """The part that a tensor belongs to, if SGLang may leave that part out as a whole."""
    if is_in_tower(name):
        return "towers"
    patterns = spec.family.optional_modules if spec else ()
    matches = (re.match(pattern, name) for pattern in patterns)
    return next((match[0] for match in matches if match), None)


def is_preset(spec: ModelSpec | None, parameter: str) -> bool:
    """Whether SGLang's own value is right for a parameter that the checkpoint does not fill."""
    return _matches((*_PRESET, *(spec.family.preset if spec else ())), parameter)


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
