"""The server's flags, sorted by whether `fit` can count what they take."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

from sglang_laguna.backend.cache_sizes import FlagParser, parse_flags
from sglang_laguna.errors import LagunaError

ALL_TO_ALL_FLAG, DRAFT_FLAG = "--moe-a2a-backend", "--speculative-algorithm"
# Each takes memory that is not counted here: by the flag that names it, its fields and what it is.
UNCOUNTED = {
    ALL_TO_ALL_FLAG: ("moe_a2a_backend$|deepep_", "the transport's buffers and a larger workspace"),
    DRAFT_FLAG: ("speculative_", "the draft's layers, workspace and KV cache"),
    "--enable-lora": (".*lora", "the adapters"),
    "--ep-num-redundant-experts": ("ep_num_redundant_experts", "the replicas"),
    "--enable-eplb": ("enable_eplb", "room for a layer's largest expert in each slot"),
}
# These divide the weights in other ways, or change them.
_UNSIZED = re.compile(
    r"(pp|dp|dcp|attn_dp|attn_cp|moe_dp|moe_dense_tp|shared_experts_tp|lm_head_vp)_size"
    r"|quantization|enable_(dp_attention|dp_lm_head|prefill_cp|hisparse)|mm_enable_dp_encoder"
    r"|(encoder|language|language_model)_only|json_model_override_args|config"
)
_COUNTS = ("tp_size", "ep_size", "nnodes", "context_length")


@dataclass(frozen=True)
class LaunchLine:
    is_given: bool
    fields: dict[str, Any]  # of `ServerArgs`, where they differ from its defaults
    uncounted: list[str]
    offload_gib: int

    @classmethod
    def of(cls, words: Sequence[str], options: dict[str, Any]) -> LaunchLine:
        """`options` are `fit`'s own, by the fields that they stand for."""
        fields = parse_flags(_without_model(words)) if words else {}
        for name, value in options.items():
            if value is not None and fields.setdefault(name, value) != value:
                raise LagunaError(f"{_flag(name)} is given as {value} and as {fields[name]}.")
        if not 0 < (fraction := fields.get("mem_fraction_static", 1)) <= 1:
            raise LagunaError(f"--mem-fraction-static is {fraction:g}, but must be 0 to 1.")
        if small := [name for name in _COUNTS if fields.get(name, 1) < 1]:
            raise LagunaError(f"{_flag(small[0])} must be at least 1.")
        if (offload_gib := fields.pop("cpu_offload_gb", 0)) < 0:
            raise LagunaError(f"--cpu-offload-gb is {offload_gib}, but must be 0 or more.")
        if words:
            fields.setdefault("tp_size", 1)  # as the server does, whatever cards are here
        if unsized := next(filter(_UNSIZED.fullmatch, fields), None):
            raise LagunaError(f"fit cannot size a server that is given {_flag(unsized)}.")
        uncounted = []
        for flag, (pattern, _) in UNCOUNTED.items():
            if names := [name for name in fields if re.match(pattern, name)]:
                uncounted.append(flag)
                fields = {name: value for name, value in fields.items() if name not in names}
        return cls(bool(words), fields, uncounted, offload_gib)


def _without_model(words: Sequence[str]) -> list[str]:
    """Without the program, and the flags that choose the model, its code and our backend."""
    parser = FlagParser(add_help=False, allow_abbrev=False)
    for flag in ("--model-path", "--model", "--moe-runner-backend", "--quantization"):
        parser.add_argument(flag, nargs="?")
    parser.add_argument("--trust-remote-code", action="store_true")
    ours, rest = parser.parse_known_args(list(dropwhile(lambda it: it[:2] != "--", words)))
    if ours.quantization not in (None, "exl3"):
        rest += ["--quantization", ours.quantization]
    return rest


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
