"""`--for exllamav3`: `--bpw`, within what that engine can load."""

from __future__ import annotations

from typing import Any

from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.outputs.exllamav3 import Exllamav3Output
from sglang_laguna.convert.recipes.rates import RatesRecipe
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.models.family import QKV
from sglang_laguna.models.packed_modules import last_word

_NORMALISED = {"norm_topk_prob": (True,)}
# By `model_type`, the config's keys for which exllamav3 takes only some values.
MODELS: dict[str, dict[str, tuple[Any, ...]]] = {
    "laguna": _NORMALISED | {"gating": (True, "per-head"), "moe_router_logit_softcapping": (0,)},
    "qwen3_moe": _NORMALISED | {"mlp_only_layers": ([], None), "decoder_sparse_step": (1,)},
    "qwen3_next": _NORMALISED,
    "qwen3_5_moe": _NORMALISED,
    "qwen3_5_moe_text": _NORMALISED,
    "glm4_moe": _NORMALISED,
    "glm4_moe_lite": _NORMALISED,
    "deepseek_v3": _NORMALISED,
    "glm_moe_dsa": _NORMALISED,
    "mixtral": {},
}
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
        for key, allowed in MODELS[kind].items():
            if (value := self.spec.text_config.get(key, allowed[0])) not in allowed:
                raise _refused(f"a model whose {key} is {value}")
        if isinstance(description, Source):
            for name in description.other_weights():
                module, stored = name.removesuffix(".weight"), description.base.get(name)
                is_fp8 = stored and stored.info.dtype.is_floating_point
                if description.is_quantized(module) and not is_fp8:
                    raise _refused(f"4-bit linear layers, such as {module}")

    def encodes(self, linear: Linear, source: Source) -> bool:
        needs_padded_bias = linear.outputs % ROTATION and f"{linear.module}.bias" in source.base
        return last_word(linear.module) in _TRELLISES and not needs_padded_bias


def _refused(what: str) -> LagunaError:
    return LagunaError(f"--for exllamav3 cannot write {what}; leave that option out")
