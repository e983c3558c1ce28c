"""A full-size stock pack of each family, as a sparse file that has only its header."""

import json
import re
from math import prod

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from sglang_laguna.models.needless import is_in_tower
from sglang_laguna.models.spec import model_spec, padded
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.random_model import LAGUNA_S
from tests.models.published import PUBLISHED, local, qwen, routed, sizes
from tests.models.recipes import RECIPES, Recipe
from tests.models.writers import DESCRIPTIONS, STEPS_TOWER


def heads(queries, keys):
    return {"num_attention_heads": queries, "num_key_value_heads": keys}


INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
QWEN_3_8 = {"linear_num_value_heads": 48, "partial_rotary_factor": 0.25}
# transformers has these built in. Its full layers are the first and every sixth.
MIMO = {"swa_num_key_value_heads": 8}
MIMO["hybrid_layer_pattern"] = [int(layer > 0 and layer % 6 != 5) for layer in range(70)]
KIMI = sizes(61, 7168, 8) | routed(384, 2048) | heads(64, 64) | {"first_k_dense_replace": 1}
GEMMA = {"enable_moe_block": True, "top_k_experts": 2, "intermediate_size": 2112}
GEMMA |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
GEMMA |= {"num_global_key_value_heads": 2}
GEMMAS_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
GEMMAS_TOWER |= heads(16, 16) | {"head_dim": 72}
NEMOTRON = {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", "mamba_num_heads": 64}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 3712}
# Where the published sizes are neither transformers' defaults nor in `PUBLISHED`.
SIZES = {
    "laguna": LAGUNA_S.config(),
    "qwen3_moe": sizes(48, 2048, 8) | qwen(128, 768) | heads(32, 4) | {"head_dim": 128},
    "granitemoe": sizes(24, 1024, 8) | local(32, 512) | heads(16, 8),
    "qwen3_5_moe": sizes(40, 2048, 8) | qwen(256, 512),  # 35B-A3B, where the tower weighs most
    "qwen4_exp": heads(24, 2) | INDEXER | QWEN_3_8,
    "mimo_v2": MIMO,
    "mimo_v2_flash": MIMO | {"hybrid_layer_pattern": MIMO["hybrid_layer_pattern"][:48]},
    "deepseek_v41": {"q_lora_rank": 1280},
    "deepseek_v32": PUBLISHED["deepseek_v3"][0],
    "glm4_moe_lite": sizes(47, 2048, 4) | routed(64, 1536),
    "kimi_k2": KIMI,
    "kimi_k25": KIMI,
    "qwen3_vl_moe": sizes(48, 2048, 8) | qwen(128, 768) | heads(32, 4) | {"head_dim": 128},
    **dict.fromkeys(("step3p5", "step3p7"), sizes(45, 4096, 8) | routed(288, 1280)),
    "gpt_oss": sizes(24, 2880, 4) | local(32, 2880),  # 20B
    "gemma4": sizes(30, 2816, 8) | qwen(128, 704) | heads(16, 8) | GEMMA,  # 26B-A4B
    "nemotron_h": sizes(52, 2688, 6) | routed(128, 1856) | heads(32, 2) | NEMOTRON,  # 3 Nano
    "hy_v3": sizes(80, 4096, 8) | qwen(192, 1536),
    "mistral4": sizes(36, 4096, 4) | routed(128, 2048),
}
SIZES["qwen4_moe"] = SIZES["qwen4_exp"]
# The matrices that exllamav3 1.7.4 leaves in 16 bits.
UNQUANTIZED = re.compile(
    r"embed|\.(gate|router(\.layer|\.gate|\.proj)?|shared_expert_gate|kv_b_proj|wk|weights_proj|b_proj"
    r"|[fg]_[ab]_proj|in_proj_(a|b|ba)|input_mix_weight_\w+|block_inject_weight)$"
)
BYTES = {"BF16": 2, "F16": 2, "I16": 2, "I32": 4, "I64": 8, "F8_E4M3": 1, "F8_E8M0": 1}


def full_config(family):
    published = PUBLISHED.get("qwen4_exp" if family == "qwen4_moe" else family, [{}])[0]
    text = published.get("text_config", published) | SIZES.get(family, {})
    return {key: it for key, it in text.items() if key != "model_type"}


def write_hollow_pack(family, folder, experts=None, bits=3):
    """At exllamav3's usual rates: 4-bit linears, and a 6-bit head and vision tower."""
    recipe, text = RECIPES.get(family, Recipe({})), full_config(family)
    if experts:
        keys = text.keys() & {"num_local_experts", "n_routed_experts", "num_experts"}
        text |= dict.fromkeys([*keys, "num_experts_per_tok"], experts)
    model_type = {"model_type": family} if recipe.wrapper_type else {}
    fields = {"text_config": text | model_type} if recipe.wrapper else text
    fields = fields | ({"vision_config": GEMMAS_TOWER} if family == "gemma4" else {})
    config = AutoConfig.for_model(recipe.model_class or recipe.wrapper_type or family, **fields)
    model_class = AutoModelForImageTextToText if recipe.wrapper else AutoModelForCausalLM
    with torch.device("meta"):
        model = model_class.from_config(config, dtype=torch.bfloat16)
    state = model.state_dict()
    state = {name: it for name, it in state.items() if not re.search(r"\.experts\.\w+_proj", name)}
    config = json.loads(config.to_json_string(use_diff=False)) | {"model_type": family}
    config.get("text_config", config).update(text)
    config |= {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    tensors = {}
    for name, tensor in revert_weight_conversion(model, state).items():
        for pattern, replacement in (
            recipe.misnamed | recipe.published_names | STEPS_TOWER
        ).items():
            name = re.sub(pattern, replacement, name)
        if recipe.unwrapped and name.startswith(recipe.siblings_only):
            continue
        module = name.removesuffix(".weight")
        if tensor.dim() == 2 and module != name and not UNQUANTIZED.search(module):
            rate = 6 if is_in_tower(name) or module.endswith("head") else 4
            tensors |= trellis(module, *tensor.shape, rate)
        else:
            tensors[name] = "BF16", list(tensor.shape)
    spec = model_spec(config).named_as(tensors)
    for layer in spec.sparse_layers:
        for expert in range(spec.num_experts):
            for projection in spec.projections:
                module = spec.matrix_name(layer, expert, projection)
                tensors |= trellis(module, *spec.matrix_shape(projection), bits)
                if spec.family.biased:
                    tensors[f"{module}.bias"] = tensors[f"{module}.svh"]
    write_json(folder / "config.json", config | DESCRIPTIONS["stock"])
    write_header(folder / "model.safetensors", tensors)


def trellis(module, outputs, inputs, bits):
    outputs, inputs = padded(outputs), padded(inputs)
    return {
        f"{module}.trellis": ("I16", [inputs // 16, outputs // 16, int(16 * bits)]),
        f"{module}.suh": ("F16", [inputs]),
        f"{module}.svh": ("F16", [outputs]),
        f"{module}.mul1": ("I32", []),
    }


def write_header(path, tensors):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + BYTES[dtype] * prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    data = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(data).to_bytes(8, "little") + data)
        file.truncate(file.tell() + end)
