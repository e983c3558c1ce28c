"""A config's RoPE, from either of its forms, in the keys that SGLang's classes read.

Older configs have `rope_theta`, `partial_rotary_factor` and `rope_scaling`. transformers 5 saves
all three as `rope_parameters`, which in some families has an entry for each kind of layer.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_number, as_object, shown, wrong

Rope = dict[str, Any]
THETA, SHARE = "rope_theta", "partial_rotary_factor"
FULL, SLIDING = "full_attention", "sliding_attention"
_FORMS = ("rope_parameters", "rope_scaling")
# SGLang's `dynamic` and `longrope` do not follow a sequence's length, as transformers' do.
_TYPES = ("default", "linear", "llama3", "yarn")


def stated(config: Mapping[str, Any]) -> Rope:
    """Both forms as one. Unlike in transformers, adding `rope_scaling` does not lose theta."""
    rope = {key: config[key] for key in (THETA, SHARE) if config.get(key) is not None}
    for key in _FORMS:
        rope |= _typed(as_object(config.get(key) or {}, key))
    return rope


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """With a launch's overrides, which win in either form over either form."""
    given = {**overrides, **as_object(overrides.get("text_config") or {}, "text_config")}
    rope = stated(config)
    if any(key in given and given[key] is None for key in _FORMS):
        rope = _unscaled(rope)
    return {**config, **given, "rope_parameters": rope | stated(given), "rope_scaling": None}


def numbers(rope: Rope) -> Rope:
    return {key: rope[key] for key in (THETA, SHARE) if key in rope}


def is_scaled(rope: Rope) -> bool:
    return bool(rope.get("rope_type", "default") != "default")


def scaling(rope: Rope) -> Rope | None:
    return (
        {key: it for key, it in rope.items() if key not in (THETA, SHARE)}
        if is_scaled(rope)
        else None
    )


def is_nested(rope: Rope) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def flat(rope: Rope, types: tuple[str, ...] = _TYPES) -> Rope:
    """`types` are those that the family's class in SGLang computes rightly."""
    if is_nested(rope):
        raise wrong("rope_parameters", rope, "one set of values for SGLang's class of this model")
    if (kind := rope.get("rope_type", "default")) not in types:
        raise LagunaError(
            f"rope_type is {shown(kind)}, but SGLang computes only {', '.join(types)} RoPE "
            "rightly for this model."
        )
    return rope


def servable(rope: Rope, types: tuple[str, ...] = _TYPES) -> Rope:
    """SGLang ignores YaRN's `attention_factor`, but has a multiplier of the usual one."""
    rope = flat(_typed(rope), types)
    if rope.get("rope_type") != "yarn" or rope.get("attention_factor") is None:
        return rope
    if rope.keys() & {"mscale", "mscale_all_dim"}:
        raise LagunaError("SGLang cannot serve YaRN with both attention_factor and an mscale.")
    usual = 1 + 0.1 * math.log(max(as_number(rope.get("factor"), "YaRN's factor"), 1))
    return rope | {"attn_factor": as_number(rope["attention_factor"], "attention_factor") / usual}


def by_kind(rope: Rope, usual_share: float) -> dict[str, Rope]:
    """Of a nested RoPE. Scaling that stands beside the entries is for full attention."""
    ropes = {}
    for kind in (FULL, SLIDING):
        if rope.get(kind):
            own = {THETA: rope.get(THETA), SHARE: usual_share} | _typed(as_object(rope[kind], kind))
            as_number(own[THETA], f"{THETA} of {kind}")
            beside = {key: it for key, it in rope.items() if key not in (FULL, SLIDING)}
            ropes[kind] = own | ((kind == FULL and scaling(beside)) or {})
    return ropes


def as_parameters(config: Mapping[str, Any], types: tuple[str, ...] = _TYPES) -> dict[str, Any]:
    """For a class that reads everything from `rope_parameters`."""
    return {"rope_parameters": rope} if (rope := servable(stated(config), types)) else {}


def without_scaling(config: Mapping[str, Any]) -> dict[str, Any]:
    """For a class that reads only theta from there."""
    return as_parameters(config, ("default",))


def in_both_forms(config: Mapping[str, Any]) -> dict[str, Any]:
    """For a class that reads theta or the share of rotated channels only in the older form."""
    return numbers(stated(config)) | as_parameters(config)


def _typed(rope: Rope) -> Rope:
    """Both spellings, so that neither is left over from a RoPE that this one is laid over."""
    kind = rope.get("rope_type") or rope.get("type")
    return rope | {"rope_type": kind, "type": kind} if kind else rope


def _unscaled(rope: Rope) -> Rope:
    kept = {key: it for key, it in rope.items() if key in (THETA, SHARE) or key.startswith("mrope")}
    kinds = {key: _unscaled(it) for key, it in rope.items() if isinstance(it, dict)}
    return kept | kinds | {"rope_type": "default"}
