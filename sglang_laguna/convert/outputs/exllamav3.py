"""The layout of `--for exllamav3`: that of `--bpw`, as exllamav3's own converter would write it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sglang_laguna.checkpoint.markers import CONFIG_KEY
from sglang_laguna.checkpoint.up_scale import DIVISOR
from sglang_laguna.convert.outputs.output import Tensors
from sglang_laguna.convert.outputs.stock import StockOutput
from sglang_laguna.convert.sources.model import empty_model
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.models.families.qwen3_next import attention_interval
from sglang_laguna.models.spec import ModelSpec

# Where a config leaves these out, exllamav3 has no default, or another than transformers'.
_SPELLED_OUT = ("indexer_types", "routed_scaling_factor")
# exllamav3 prefers these to `rope_parameters`, which transformers prefers or reads alone.
_BESIDE_ROPE = ("rope_theta", "partial_rotary_factor", "rope_scaling", "rotary_dim")


class Exllamav3Output(StockOutput):
    def other_engines(self) -> list[str]:
        return ["exllamav3"]

    def describe(self, source: Source) -> dict[str, dict[str, Any]]:
        files = super().describe(source)
        config = files["config.json"]
        # Without a version it is read as exllamav3's own packs are, so its folds are undone.
        del config[CONFIG_KEY]["format_version"]
        config |= _config_keys(config, self.spec)
        full = empty_model(source).config
        config |= {key: getattr(full, key) for key in _SPELLED_OUT if hasattr(full, key)}
        text, full_text = config.get("text_config", config), full.get_text_config()
        _spell_out_rope(text, full_text)
        if is_hybrid_qwen(full_text):
            text["full_attention_interval"] = attention_interval(full_text.layer_types)
        return files

    def _stored(self, source: Source, module: str, matrix: Exl3Matrix) -> Tensors:
        tensor = source.spec.parse(f"{module}.weight")
        if tensor and tensor.projection == "up" and self.spec.family.may_divide_up(tensor.layer):
            matrix = replace(matrix, svh=matrix.svh / DIVISOR)
        return super()._stored(source, module, matrix)

    def _copied(self, source: Source, name: str) -> Tensors:
        """exllamav3 knows a router's bias by one name, and routes without it under any other."""
        stored, biases = name, self.spec.family.router_biases
        if (layer := source.spec.layer_of(name)) in self.spec.sparse_layers:
            block = source.spec.block_module(layer)
            if name.removeprefix(f"{block}.") in biases:
                stored = f"{block}.{biases[0]}"
        return {stored: source.base.read(name)}


def is_hybrid_qwen(config: Any) -> bool:
    """For those, SGLang reads `full_attention_interval` in place of `layer_types`."""
    return bool(config.model_type.startswith(("qwen3_next", "qwen3_5")))


def ropes(config: Any) -> dict[str | None, dict[str, Any]]:
    """transformers' RoPE parameters, by kind of layer where the model tells those apart."""
    if config.model_type != "laguna":
        return {None: config.rope_parameters}
    return {kind: config.rope_parameters[kind] for kind in config.layer_types}


def yarn_length(rope: dict[str, Any]) -> float | None:
    """The `max_position_embeddings` from which exllamav3 works out YaRN's `factor` correctly."""
    if rope["rope_type"] != "yarn" or rope["factor"] is None:
        return None
    return float(rope["factor"] * rope["original_max_position_embeddings"])


def _spell_out_rope(text: dict[str, Any], config: Any) -> None:
    """Each engine has its own defaults, and its own order among the places where a key may be."""
    for key in _BESIDE_ROPE:
        text.pop(key, None)
    for kind, rope in ropes(config).items():
        if length := yarn_length(rope):
            text["max_position_embeddings"] = int(length)
        if kind:
            own = {kind: {"partial_rotary_factor": 1.0} | rope}
            text["rope_parameters"] = (text.get("rope_parameters") or {}) | own
            continue
        # SGLang's Qwen3-Next knows only this older spelling.
        text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        text.pop("rope_parameters", None)
        text["rope_parameters" if rope["rope_type"] == "default" else "rope_scaling"] = rope


def _config_keys(config: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """What exllamav3 asks for, and transformers leaves out or spells otherwise."""
    if config["model_type"] == "laguna":
        dense = [layer for layer in range(spec.num_layers) if layer not in spec.sparse_layers]
        return {"gating": "per-head", "norm_topk_prob": True, "mlp_only_layers": dense}
    return {"num_experts": spec.num_experts} if config["model_type"] == "qwen3_moe" else {}
