"""The served checkpoint, and what SGLang is told of it.

SGLang knows no EXL3. It gets the description of the weights that it loads itself, if they have one.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

from transformers import AutoConfig

from sglang_laguna.backend import compat
from sglang_laguna.backend.fused_qkv import layout_fixes
from sglang_laguna.checkpoint.description import quantization_config
from sglang_laguna.checkpoint.hybrid import Checkpoint, open_checkpoint
from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT_FILE
from sglang_laguna.models.packed_modules import stored_place
from sglang_laguna.models.rope import is_nested, overridden
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.files import errors_at

_UNQUANTIZED = "laguna_unquantized"  # on a config that has had its description taken away
_served: dict[str, Callable[[], Checkpoint]] = {}  # by `--model-path`


def open_served_checkpoint(arguments: Any) -> Checkpoint:
    checkpoint = _open(arguments, weights=arguments.load_format != "dummy")
    _served[arguments.model_path] = lambda: checkpoint
    _apply_hooks()
    return checkpoint


def describe_when_asked(arguments: Any) -> None:
    """For a process that loads no weights, but may read the model's config."""
    _served[arguments.model_path] = cache(lambda: open_described(arguments))
    _apply_hooks()


def open_described(arguments: Any) -> Checkpoint:
    """It downloads no weights."""
    return _open(arguments, weights=False)


def _open(arguments: Any, weights: bool) -> Checkpoint:
    revision, cache_dir = arguments.revision, arguments.download_dir
    return open_checkpoint(
        arguments.model_path, revision=revision, cache_dir=cache_dir, weights=weights
    )


@cache
def _apply_hooks() -> None:
    compat.apply_hooks(
        {compat.READ_CONFIG: _read_config, compat.FIND_QUANTIZATION: _find_quantization}
    )


def _read_config(original: compat.Original, model: str, *args: Any, **kwargs: Any) -> Any:
    if model not in _served:
        return original(model, *args, **kwargs)
    checkpoint, overrides = _served[model](), kwargs.get("model_override_args") or {}
    if served_as := checkpoint.spec.family.served_as:
        with errors_at(checkpoint.model_dir / "config.json"):
            config = AutoConfig.for_model(**served_as(checkpoint.spec.text_config))
        config.update(overrides)
    else:
        config = original(model, *args, **kwargs)
    config = copy.deepcopy(config)  # SGLang caches it
    # Other readers build no model, and must not be refused for what the launch overrides.
    if "model_override_args" in kwargs:
        with errors_at(checkpoint.model_dir / "config.json"):
            fix_attention(config, checkpoint.spec, overrides)
    description = _description_for_sglang(checkpoint)
    if fixes := checkpoint.spec.config_fixes | layout_fixes(checkpoint):
        for settings in _holders(config):
            held = settings.keys() | (fixes.keys() - checkpoint.spec.text_config.keys())
            settings.update({key: value for key, value in fixes.items() if key in held})
    if description == quantization_config(checkpoint.config):
        return config
    for settings in _holders(config):
        if settings is vars(config) or "quantization_config" in settings:
            settings["quantization_config"] = copy.deepcopy(description)
    setattr(config, _UNQUANTIZED, description is None)
    return config


def fix_attention(config: Any, spec: ModelSpec, overrides: dict[str, Any]) -> None:
    """`config` is what SGLang made of the file and `overrides`."""
    fixes = spec.family.attention_fixes(overridden(spec.text_config, overrides))
    given = overrides | (overrides.get("text_config") or {})
    # A fixed `rope_parameters` has the overrides in it already.
    fixes |= {key: given[key] for key in fixes.keys() & given.keys() - {"rope_parameters"}}
    *wrappers, text = _holders(config)
    if "rope_parameters" in fixes:
        own = text.get("rope_parameters") or {}  # with the class's defaults
        own = {} if is_nested(own) else own
        fixes["rope_parameters"] = {"rope_type": "default"} | own | fixes["rope_parameters"]
        text.pop("rope_scaling", None)  # of a text config that is still a dict, where it would win
    text.update(copy.deepcopy(fixes))
    for settings in wrappers:
        settings.update({key: text[key] for key in fixes if key in settings})


def _holders(config: Any) -> list[dict[str, Any]]:
    holders = filter(None, (config, getattr(config, "text_config", None)))
    return [holder if isinstance(holder, dict) else vars(holder) for holder in holders]


def _find_quantization(original: compat.Original, model_config: Any) -> Any:
    """SGLang would fall back on a stale `MODELOPT_FILE`."""
    return None if getattr(model_config.hf_config, _UNQUANTIZED, False) else original(model_config)


def _description_for_sglang(checkpoint: Checkpoint) -> dict[str, Any] | None:
    layout = checkpoint.layout
    if not (description := layout.other_quantization):
        return description
    # `LinearSource` sees to these. SGLang would take their names for an MTP layer's as well.
    placed = {module for module in layout.dense if stored_place(checkpoint.spec, module)}
    plain = [module for module in layout.unquantized_modules if module not in placed]
    if isinstance(layers := description.get("quantized_layers"), dict):
        description = description | {"quantized_layers": _without_runner_needs(layers, checkpoint)}
    if "quantized_layers" in description and not (checkpoint.model_dir / MODELOPT_FILE).exists():
        # Unless a mixed-precision description mentions the KV cache, SGLang wants that file.
        description = {"kv_cache_quant_algo": None} | description
    return _ignoring(description, plain) if plain else description


def _without_runner_needs(layers: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """On sm_100, SGLang refuses every runner but its own two for a Qwen's W4A16 experts."""

    def entry(name: str, settings: Any) -> Any:
        is_ours = ".experts" in name and checkpoint.spec.layer_of(name) in checkpoint.layout.forms
        if is_ours and isinstance(settings, dict) and settings.get("quant_algo") == "W4A16_NVFP4":
            return settings | {"quant_algo": "NVFP4"}
        return settings

    return {name: entry(name, settings) for name, settings in layers.items()}


def _ignoring(description: dict[str, Any], plain: list[str]) -> dict[str, Any]:
    # Each of SGLang's methods reads the first of its spellings that is there.
    spellings = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")
    keys = [key for key in spellings if key in description] or ["ignore", "ignored_layers"]
    return description | {key: [*(description.get(key) or ()), *plain] for key in keys}
