"""Qwen3.8-Flash-Next, whose MoE block and tensor names are Qwen3.5's."""

from dataclasses import replace
from typing import Any

from sglang_laguna.models import rope
from sglang_laguna.models.families.qwen3_5_moe import QWEN3_5_MOE
from sglang_laguna.models.family import Config, Tables, layer_numbers
from sglang_laguna.storage.fields import as_integer

_USUAL_PARTS, _MAX_PARTS = 512, 1 << 12


def _tables(config: Config) -> Tables:
    parts = config.get("split_ngram_parts") or _USUAL_PARTS
    names = dict.fromkeys(
        f"ple.ple_embedding.ngram_embedding.shard_{part}.weight"
        for part in range(as_integer(parts, "split_ngram_parts", 1, _MAX_PARTS))
    )
    return {number - 1: names for number in layer_numbers(config, "ple_layer_ids")}


def _attention_fixes(config: Config) -> dict[str, Any]:
    """Unless told, SGLang rotates a quarter of a head.

    transformers rotates all of it, but takes such a config only if the indexer's heads are as wide.
    """
    head, indexer = config.get("head_dim", 256), config.get("indexer_head_dim")
    is_whole = isinstance(head, int) and isinstance(indexer, int) and head <= indexer
    return ({rope.SHARE: 1.0} if is_whole else {}) | rope.in_both_forms(config)


QWEN4_EXP = replace(
    QWEN3_5_MOE,
    tables=_tables,
    attention_fixes=_attention_fixes,
    # Statistics from training, and a cache of hashes.
    needless=lambda config: (r"\.ple_embedding\.(\w+\.)?(hashstats_\w+|token_lookup)$",),
    wrapper_ties_head=True,
)
# The same model under its release name.
QWEN4_MOE = replace(
    QWEN4_EXP, transformers_gap=lambda config: "transformers knows Qwen4's class only as qwen4_exp"
)
