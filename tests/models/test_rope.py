"""SGLang's config of each family must hold the same RoPE and layers from either form."""

import copy
import json
import math

import pytest

from sglang_laguna.errors import LagunaError
from sglang_laguna.models.families import FAMILIES
from sglang_laguna.models.rope import overridden
from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import read_json, write_json
from sglang_laguna.testing.random_model import LAGUNA_S
from tests.models import recipes, writers
from tests.models.stand_ins import worker

THETA, SHARE, NEW, OLD = "rope_theta", "partial_rotary_factor", "rope_parameters", "rope_scaling"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
PLAIN = {"rope_type": "default", THETA: 1e7}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
HALF, THETAS = {SHARE: 0.5}, [1e7, 1e4]
BY_KIND = {FULL: PLAIN | HALF, SLIDING: PLAIN | {THETA: 2e4}}
# Where each class reads theta, the rotated channels and the scaling. A dot goes into an object.
USUAL = {f"{NEW}.{THETA}": 1e7, f"{NEW}.factor": 4.0, f"{NEW}.rope_type": "yarn"}
BESIDE = USUAL | {THETA: 1e7} | HALF
UNSCALED = ("mixtral", "granitemoe", "hy_v3")
READS = {
    **dict.fromkeys(FAMILIES, USUAL),
    **{family: {f"{NEW}.{THETA}": 1e7} for family in UNSCALED},
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text"), BESIDE),
    **dict.fromkeys(("qwen4_exp", "qwen4_moe", "mimo_v2", "mimo_v2_flash"), BESIDE),
    "glm4_moe": USUAL | {f"{NEW}.{SHARE}": 0.5},
    "minimax_m2": USUAL | {"rotary_dim": 32},
    "minimax_m3_vl": USUAL | {"rotary_dim": 64},
    "mistral4": USUAL | {f"{NEW}.apply_yarn_scaling": False},
    "laguna": {THETA: 1e7, "full_rope_scaling.factor": 4.0, "swa_rope_scaling": None} | HALF,
}
# The first two have no RoPE, and the others no single one.
for family in ("glm5_next", "nemotron_h", "gemma4", "step3p5", "step3p7"):
    del READS[family]


def in_both_forms():
    for family, reads in READS.items():
        scaling = {"rope_type": "default"} if family in UNSCALED else YARN
        if family.startswith(("qwen3_next", "qwen4")):
            # SGLang's config classes raise at some forms of YaRN, before we could change anything.
            scaling = {"rope_type": "linear", "factor": 4.0}
            reads = reads | {f"{NEW}.rope_type": "linear"}
        numbers = {THETA: 1e7} | HALF
        yield family, numbers | {OLD: scaling}, {}, reads
        yield family, {NEW: numbers | scaling}, {}, reads
        # As a model's card has it added, to the file or to the launch.
        yield family, {NEW: PLAIN | HALF, OLD: scaling}, {}, reads
        yield family, {NEW: PLAIN | HALF | {THETA: 5.0}}, {THETA: 1e7, OLD: scaling}, reads
        yield family, numbers | {THETA: 5.0}, {NEW: {THETA: 1e7} | scaling}, reads


# The family, what its file says, the launch's overrides, and what SGLang must hold.
CASES = [
    *in_both_forms(),
    *(
        (family, {"layer_types": [FULL] * 2}, {}, {"full_attention_layer_ids": [0, 1]})
        for family in ("qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp")
    ),
    ("qwen3_next", {}, {"full_attention_interval": 1}, {"full_attention_layer_ids": [0, 1]}),
    ("qwen3_5_moe", {NEW: PLAIN}, {"text_config": {NEW: YARN | HALF}}, BESIDE),
    ("qwen3_moe", {NEW: PLAIN | YARN}, {OLD: None}, {NEW: PLAIN | {"type": "default"}}),
    (
        "qwen3_moe",
        {NEW: PLAIN | YARN | {"attention_factor": 1.0}},
        {},
        {f"{NEW}.attn_factor": 1 / (1 + 0.1 * math.log(4))},
    ),
    ("qwen4_exp", {NEW: PLAIN}, {}, {SHARE: 1.0}),
    ("qwen4_moe", {NEW: PLAIN, "head_dim": 256}, {}, {SHARE: 0.25}),
    ("minimax_m2", {NEW: PLAIN | HALF}, {"rotary_dim": 16}, {"rotary_dim": 16}),
    ("minimax_m2", {THETA: 1e7, "rotary_dim": 16}, {}, {"rotary_dim": 16}),
    ("gpt_oss", {THETA: 1e7}, {}, {f"{NEW}.{THETA}": 1e7, f"{NEW}.factor": 32.0}),
    ("laguna", {NEW: BY_KIND}, {}, HALF | {f"swa_{THETA}": 2e4, f"swa_{SHARE}": 1.0}),
    ("laguna", {NEW: BY_KIND}, {OLD: YARN}, READS["laguna"]),
    ("laguna", {NEW: PLAIN, f"swa_{NEW}": {THETA: 2e4}}, {}, {THETA: 1e7, f"swa_{THETA}": 2e4}),
    (
        "mimo_v2_flash",
        {NEW: {kind: it | HALF for kind, it in BY_KIND.items()}},
        {},
        HALF | {THETA: 1e7, f"swa_{THETA}": 2e4, f"{NEW}.rope_type": "default"},
    ),
    ("gemma4", {NEW: BY_KIND}, {}, {NEW: BY_KIND}),
    *(
        (family, form | {"yarn_only_types": [FULL]}, {}, {THETA: THETAS, f"{OLD}.factor": 4.0})
        for family in ("step3p5", "step3p7")
        for form in ({THETA: THETAS, OLD: YARN}, {NEW: YARN | {THETA: THETAS}})
    ),
]
REFUSED = [
    *((family, {OLD: YARN}, "rope_type is 'yarn'") for family in UNSCALED),
    *(
        (family, {OLD: {"type": "linear", "factor": 2.0}}, "rope_type is 'linear'")
        for family in ("deepseek_v3", "deepseek_v4", "glm4_moe_lite", "kimi_k25", "mistral4")
    ),
    ("qwen3_moe", {NEW: {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
    ("qwen3_next", {"layer_types": [FULL, LINEAR]}, "layer_types is"),
    ("deepseek_v3", {NEW: YARN | {"attention_factor": 1, "mscale": 1}}, "attention_factor"),
    ("deepseek_v4", {NEW: YARN | {"attention_factor": 2}}, "attention_factor is 2"),
    ("deepseek_v4", {NEW: {"main": PLAIN, "compress": YARN}}, "rope_parameters is"),
    ("gemma4", {NEW: PLAIN}, "each kind of layer"),
    ("gemma4", {NEW: BY_KIND, OLD: YARN}, "rope_type is 'yarn'"),
    ("gemma4", {NEW: {FULL: PLAIN | {"rope_type": "proportional", "factor": 2}}}, "factor of"),
    ("mimo_v2", {NEW: BY_KIND}, "alike for both"),
    ("step3p5", {OLD: YARN}, "yarn_only_types is missing"),
    ("step3p7", {NEW: BY_KIND}, "rope_parameters is"),
]


def write_config(family, stated, folder):
    recipe = recipes.RECIPES.get(family) or recipes.Recipe(LAGUNA_S.config())
    if family in ("qwen3_moe", "granitemoe"):
        recipe = recipes.Recipe(recipes.MIXTRAL | {"moe_intermediate_size": recipes.WIDTH})
    text = recipes.SIZES | recipe.text | recipe.published
    text = {k: it for k, it in text.items() if it is not None and k not in (THETA, SHARE, NEW, OLD)}
    is_wrapped = recipe.wrapper and not recipe.unwrapped
    config = {"text_config": text | stated, **recipe.wrapper} if is_wrapped else text | stated
    config |= {"model_type": recipe.wrapper_type or family, "architectures": ["Any"]}
    folder.mkdir()
    if recipe.brings_code:
        config["auto_map"] = {"AutoConfig": "configuration_own.OwnConfig"}
        (folder / "configuration_own.py").write_text(recipes.CONFIG_CODE)
    write_json(folder / "config.json", config)
    return model_spec(config)


def held(config, path):
    name, _, key = path.partition(".")
    value = getattr(config, name, None)
    return (value or {}).get(key) if key else value


@pytest.mark.in_sglang
def test_sglang_holds_what_the_config_means(tmp_path):
    from sglang.srt.configs.model_config import get_config, get_hf_text_config
    from transformers import AutoConfig, dynamic_module_utils

    from sglang_laguna.backend.served import fix_attention

    dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / "modules")
    faults = []
    for number, (family, stated, overrides, reads) in enumerate(CASES):
        if family in recipes.TOO_NEW:
            continue
        spec = write_config(family, stated, folder := tmp_path / str(number))
        given = copy.deepcopy(overrides)
        if served_as := spec.family.served_as:
            config = AutoConfig.for_model(**served_as(spec.text_config))
            config.update(given)
        else:
            config = get_config(str(folder), True, model_override_args=given)
        fix_attention(config, spec, overrides)
        text = get_hf_text_config(config)
        if (found := {path: held(text, path) for path in reads}) != reads:
            faults.append(f"{family} with {stated} and {overrides} has {found}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(("family", "stated", "message"), REFUSED)
def test_what_sglang_would_get_wrong_is_refused(family, stated, message):
    for config in (overridden(stated, {}), overridden({}, stated)):
        with pytest.raises(LagunaError, match=message):
            FAMILIES[family].attention_fixes(config)


@pytest.fixture
def saved_by_transformers(tmp_path):
    rope = PLAIN | HALF
    pack, _, _ = writers.write_family("qwen3_next", "experts-only", tmp_path, rope_parameters=rope)
    config = read_json(pack / "config.json")
    del config["full_attention_interval"]
    write_json(pack / "config.json", config)
    return pack


@pytest.mark.in_sglang
def test_the_model_is_built_with_the_fixes(saved_by_transformers):
    overrides = json.dumps({OLD: YARN | {"attention_factor": 1.5}}, separators=(",", ":"))
    with worker(saved_by_transformers, "cpu", f"--json-model-override-args {overrides}") as runner:
        rope = runner.model.model.layers[1].rotary_emb
    assert (rope.base, rope.rotary_dim, rope.scaling_factor) == (1e7, 64, 4.0)
    assert rope.mscale == pytest.approx(1.5)
