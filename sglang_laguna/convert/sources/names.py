"""Which of a checkpoint's tensors make up each tensor of transformers' text model."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
)

from sglang_laguna.convert.sources.model import body_path
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError


class Stored(NamedTuple):
    names: tuple[str, ...]
    axis: int = 0  # along which several are joined


def stored_names(model: Any, source: Source) -> dict[str, Stored]:
    """Neither may have any left over, but for a multimodal model's other parts."""
    kinds = dict.fromkeys((model.config.model_type, model.config.get_text_config().model_type))
    rules = [rule for kind in kinds for rule in get_checkpoint_conversion_mapping(kind) or []]
    wanted, body = model.state_dict().keys(), body_path(model)
    parts: dict[str, list[tuple[tuple[int, ...], str, int]]] = defaultdict(list)
    for name in source.other_weights():
        key, place, axis = _converted(name, rules)
        # A checkpoint may lack the prefix of the model's body, or of its wrapper.
        keys: tuple[str, ...] = (key, f"{body}.{key}", key.replace("model.", f"{body}.", 1))
        keys += (key.replace(f"{body}.model.", f"{body}."),)  # or have both, as Mistral's do
        keys += (key.replace("model.language_model.", f"{body}."),)  # or keep a lost wrapper's
        parts[next((it for it in keys if it in wanted), key)].append((place, name, axis))
    stored = {
        key: Stored(tuple(name for _, name, _ in sorted(found)), found[0][2])
        for key, found in parts.items()
        if body == "model" or key.startswith((f"{body}.", "lm_head."))
    }
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    if is_tied and (tied := stored.get(f"{body}.embed_tokens.weight")):
        stored.setdefault("lm_head.weight", tied)
    folder, kind = source.folder, type(model).__name__
    if missing := sorted(wanted - stored.keys()):
        raise LagunaError(f"{folder} lacks {missing[0]}, which transformers' {kind} needs")
    if extra := sorted(stored.keys() - wanted):
        name = stored[extra[0]].names[0]
        raise LagunaError(f"{folder} holds {name}, which {kind} has no place for")
    return stored


def _converted(name: str, rules: list[Any]) -> tuple[str, tuple[int, ...], int]:
    """The model's name for a tensor, its place among those joined under that, and their axis."""
    for rule in rules:
        if isinstance(rule, WeightRenaming) and not isinstance(rule, PrefixChange):
            name = rule.rename_source_key(name)[0]
    for rule in rules:
        if isinstance(rule, WeightConverter) and isinstance(rule.operations[0], Concatenate):
            key, pattern = rule.rename_source_key(name)
            if pattern is not None:
                numbers = map(int, re.findall("[0-9]+", name))
                return key, (rule.source_patterns.index(pattern), *numbers), rule.operations[0].dim
    return name, (), 0
