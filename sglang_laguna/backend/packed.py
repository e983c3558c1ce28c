"""Which stored matrices this server keeps packed. A few of SGLang's features read their values."""

from __future__ import annotations

from typing import Any

from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.models.packed_modules import HEAD, STORED_IN, last_word

_CUT_BY_INPUTS = (
    "o_proj",
    "out_proj",
    "index_o_proj",
    "wo_b",
    "down_proj",
    "w2",
    "proj",
    "linear_fc2",
    "c_proj",
)


def packed_modules(checkpoint: Checkpoint, arguments: Any) -> list[str]:
    """`arguments` has the fields of SGLang's `ServerArgs`."""
    modules = checkpoint.packed_linears
    read = set(STORED_IN[HEAD] if modules and _reads_head(arguments) else ())
    if arguments.enable_cp_decode_attn_tp:  # it cuts these anew at every step
        read |= {"q_b_proj", "o_proj", "wq_b", "wo_b"}
    packed = [module for module in modules if last_word(module) not in read]
    if not arguments.enable_symm_mem:
        return packed
    # All ranks must then allocate alike, but a cut inside a run gives some ranks more scratch.
    whole_runs, dense = ROTATION * arguments.tp_size, checkpoint.layout.dense
    return [
        module
        for module in packed
        if last_word(module) not in _CUT_BY_INPUTS or dense[module].shape[1] % whole_runs == 0
    ]


def packed_tables(checkpoint: Checkpoint, arguments: Any) -> list[str]:
    """The same for tables in the row format."""
    tables, algorithm = checkpoint.packed_tables, (arguments.speculative_algorithm or "").upper()
    # DFlash writes its mask token's row, and an adapter's layer takes the weight.
    is_read = algorithm == "DFLASH" or _may_adapt(arguments, {"embed_tokens"})
    return [module for module, table in tables.items() if table.is_ngram_table or not is_read]


def _may_adapt(arguments: Any, modules: set[str]) -> bool:
    """Without a list of targets, an adapter's own config may name any module."""
    targets = arguments.lora_target_modules or modules
    return bool(arguments.enable_lora or arguments.lora_paths) and not modules.isdisjoint(targets)


def _reads_head(arguments: Any) -> bool:
    if _may_adapt(arguments, {HEAD, "unembed_tokens"}):
        return True
    if arguments.speculative_token_map:
        return True
    if (arguments.speculative_algorithm or "").upper() != "DFLASH":
        return False
    return bool(arguments.tp_size > 1 or _is_domino(arguments))


def _is_domino(arguments: Any) -> bool:
    from sglang.srt.configs.model_config import get_config  # its own module differs by version
    from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config

    config = get_config(
        arguments.speculative_draft_model_path,
        arguments.trust_remote_code,
        arguments.speculative_draft_model_revision,
    )
    return bool(parse_dflash_draft_config(draft_hf_config=config).is_domino)
