"""Qwen3-Next."""

from typing import Any

from sglang_laguna.models import rope
from sglang_laguna.models.family import MAX_LAYERS, Config, Family
from sglang_laguna.storage.fields import as_list, wrong


def attention_interval(kinds: list[Any]) -> int | None:
    """From one layer of full attention to the next, if `layer_types` has them evenly apart."""
    full = [count for count, kind in enumerate(kinds, 1) if kind in (rope.FULL, "attention")]
    interval = min(full, default=len(kinds) + 1)
    return interval if full == list(range(interval, len(kinds) + 1, interval)) else None


def _attention_fixes(config: Config) -> dict[str, Any]:
    """SGLang reads no `layer_types`, only the interval between layers of full attention."""
    fixes = rope.in_both_forms(config)
    if kinds := as_list(config.get("layer_types") or [], "layer_types", MAX_LAYERS):
        if (interval := attention_interval(kinds)) is None:
            raise wrong("layer_types", kinds, "full_attention at one interval, for SGLang")
        fixes["full_attention_interval"] = interval
    return fixes


QWEN3_NEXT = Family(
    draft_block="mtp.layers.{layer}.mlp",
    least_drafts=lambda config: 1,  # its config does not mention that layer
    attention_fixes=_attention_fixes,
    all_to_all=("deepep",),
)
