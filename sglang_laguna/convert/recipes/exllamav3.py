"""`--for exllamav3`: `--bpw`, within what that engine can load."""

from __future__ import annotations

from typing import Any

from sglang_laguna.convert.linears import Linear, find_linears
from sglang_laguna.convert.outputs.exllamav3 import (
    Exllamav3Output,
    is_hybrid_qwen,
    ropes,
    yarn_length,
)
from sglang_laguna.convert.recipes.rates import RatesRecipe
from sglang_laguna.convert.sources.matrices import fp8_scale_name
from sglang_laguna.convert.sources.model import empty_model
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.models.families.qwen3_next import attention_interval
from sglang_laguna.models.family import QKV
from sglang_laguna.models.packed_modules import last_word

_NORMALISED: dict[str, tuple[Any, ...]] = {"norm_topk_prob": (True,)}
_ALL_SPARSE: dict[str, tuple[Any, ...]] = _NORMALISED | {
    "mlp_only_layers": ([], None),
    "decoder_sparse_step": (1,),
}
# It refuses to route by groups of experts, and in GLM-4.5's class it ignores them.
_UNGROUPED = _NORMALISED | {"n_group": (1, None), "topk_group": (1, None)}
_LATENT = _UNGROUPED | {
    "rope_interleave": (True,),
    "scoring_func": ("sigmoid", None),
    "topk_method": ("noaux_tc", None),
}
# By `model_type`, the config's keys for which exllamav3 takes only some values.
MODELS: dict[str, dict[str, tuple[Any, ...]]] = {
    "laguna": _NORMALISED | {"gating": (True, "per-head"), "moe_router_logit_softcapping": (0,)},
    "qwen3_moe": _ALL_SPARSE,
    "qwen3_next": _ALL_SPARSE,
    "qwen3_5_moe": _NORMALISED,
    "qwen3_5_moe_text": _NORMALISED,
    "glm4_moe": _UNGROUPED,
    "glm4_moe_lite": _LATENT,
    "deepseek_v3": _LATENT,
    "glm_moe_dsa": _LATENT | {"indexer_rope_interleave": (True, None)},
    "mixtral": {},
}
# exllamav3 heeds `partial_rotary_factor` in every model, but transformers does not in these.
_WHOLLY_ROTATED = ("qwen3_moe", "mixtral", "glm4_moe_lite", "deepseek_v3", "glm_moe_dsa")
# exllamav3 wants other linear layers in 16 bits.
_TRELLISES = (
    *(*QKV, "o_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "lm_head"),
    *("in_proj_qkvz", "in_proj_qkv", "in_proj_z", "out_proj", "gate_proj", "up_proj", "down_proj"),
)


class Exllamav3Recipe(RatesRecipe):
    layout = Exllamav3Output

    def check_model(self, description: Description) -> None:
        kind = description.config["model_type"]
        if kind not in MODELS:
            raise _refused(f"{kind}, but only {', '.join(MODELS)}")
        # A key that is left out has transformers' default, which need not be exllamav3's.
        config = empty_model(description).config.get_text_config()
        for key, allowed in MODELS[kind].items():
            if (value := getattr(config, key, allowed[0])) not in allowed:
                raise _refused(f"a model whose {key} is {value}")
        for layers, rope in ropes(config).items():
            _check_rope(kind, layers, rope)
        if is_hybrid_qwen(config) and not attention_interval(config.layer_types):
            raise _refused("a model whose layer_types follow no full_attention_interval")
        if isinstance(description, Source):
            self._check_tensors(description)

    def _check_tensors(self, source: Source) -> None:
        if (prefix := source.spec.layer_prefix) != self.spec.layer_prefix:
            raise _refused(f"layers named {prefix}N, but only {self.spec.layer_prefix}N")
        linears = find_linears(source.config, source.spec, source.base, self.settings.linear_bits)
        encoded = {linear.module for linear in linears if self.encodes(linear, source)}
        for name in source.other_weights():
            module, stored = name.removesuffix(".weight"), source.base.get(name)
            if not source.is_quantized(module):
                continue
            if not (stored and stored.info.dtype.is_floating_point):
                raise _refused(f"4-bit linear layers, such as {module}")
            if module not in encoded and not _reads_fp8_scales(source, module):
                raise _refused(f"{module} in FP8, since that engine would misread its scales")

    def encodes(self, linear: Linear, source: Source) -> bool:
        needs_padded_bias = linear.outputs % ROTATION and f"{linear.module}.bias" in source.base
        return last_word(linear.module) in _TRELLISES and not needs_padded_bias


def _check_rope(kind: str, layers: str | None, rope: dict[str, Any]) -> None:
    allowed: dict[str, tuple[Any, ...]] = {
        "rope_type": ("default", "yarn", "linear", "llama3"),
        "llama_4_scaling_beta": (0, None),  # which only exllamav3 would apply
    }
    if layers == "sliding_attention" or kind == "mixtral":
        allowed["rope_type"] = (
            "default",
        )  # exllamav3 does not scale the one, nor SGLang the other
    elif "rope_interleave" in MODELS[kind]:
        allowed["rope_type"] = ("default", "yarn")  # SGLang takes any scaling here for YaRN
    if kind in _WHOLLY_ROTATED:
        allowed["partial_rotary_factor"] = (1,)
    if kind != "deepseek_v3" and rope["rope_type"] != "default":
        allowed["mscale_all_dim"] = (0, None)  # exllamav3 ignores it
    for key, values in allowed.items():
        if (value := rope.get(key, values[0])) not in values:
            raise _refused(f"a model whose {key} is {value}" + f" in {layers}" * bool(layers))
    if (length := yarn_length(rope)) and not length.is_integer():
        raise _refused(f"a YaRN factor that stretches the context to {length} tokens")


def _reads_fp8_scales(source: Source, module: str) -> bool:
    """It takes a `weight_scale` for one of the matrix or of each row, and drops `kv_b_proj`'s."""
    name = fp8_scale_name(source.base, f"{module}.weight")
    if name != f"{module}.weight_scale":
        return name is not None
    rows = source.base.info(f"{module}.weight").shape[0]
    is_plain = source.base.info(name).shape in ((), (1, 1), (rows, 1))
    return is_plain and last_word(module) != "kv_b_proj"


def _refused(what: str) -> LagunaError:
    return LagunaError(f"--for exllamav3 cannot write {what}; leave that option out")
