"""A small random model of each family, made and saved by transformers' own class.

`write_family` swaps its experts for quantized ones, in any layout, beside a dequantized twin.
"""

import copy
import re
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sglang_laguna.formats.codebooks import MCG, MUL1
from sglang_laguna.formats.encodings import MXFP4, NVFP4, Trellis
from sglang_laguna.formats.experts import layer_of
from sglang_laguna.formats.synthetic import random_exl3, random_group
from sglang_laguna.models.spec import PROJECTIONS, model_spec, padded
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.testing.packs import EXPERTS_ONLY, expert_tensors, matrix_tensors

HIDDEN, WIDTH, EXPERTS, VOCAB = 256, 384, 8, 500
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.04,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
DENSE = {"intermediate_size": 320}
ROUTED = {
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": WIDTH,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
}
SCALED = ROUTED | {"routed_scaling_factor": 2.5, "num_nextn_predict_layers": 0}
LATENT = SCALED | DENSE | {"first_k_dense_replace": 1, "moe_layer_freq": 1, "q_lora_rank": 256}
LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16}
HYBRID_ATTENTION = {"layer_types": ["linear_attention", "full_attention"]}
QWEN = HYBRID_ATTENTION | {
    "num_experts": EXPERTS,
    "moe_intermediate_size": WIDTH,
    "shared_expert_intermediate_size": 256,
    "head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
MIXTRAL = {"num_local_experts": EXPERTS, "intermediate_size": WIDTH}
TOWER = {
    "depth": 1,
    "hidden_size": 128,
    "num_heads": 2,
    "intermediate_size": 208,
    "out_hidden_size": HIDDEN,
}
# Low enough to bind on inputs of unit size.
CLAMP = {"swiglu_limit": 1.0}
YARN = {
    "type": "yarn",
    "factor": 2.0,
    "original_max_position_embeddings": 1024,
    "beta_fast": 32,
    "beta_slow": 1,
}
# MiMo-V2 brings its own config class, which transformers lacks.
MIMO_CODE = """from transformers import PretrainedConfig
class MiMoConfig(PretrainedConfig):
    pass
"""
MIMO_ROPE = {"rope_type": "default", "partial_rotary_factor": 0.5}


@dataclass(frozen=True)
class Recipe:
    text: dict
    wrapper: dict | None = None
    # What published checkpoints have, and transformers' saved ones lack or spell otherwise.
    # `None` takes a key away.
    published: dict = field(default_factory=dict)
    published_names: dict = field(default_factory=dict)
    model_class: str | None = None  # where transformers has only a sibling's


DEEPSEEK_V4 = Recipe(
    SCALED
    | CLAMP
    | {"scoring_func": "sqrtsoftplus", "num_key_value_heads": 1, "q_lora_rank": 256, "o_groups": 2}
    | {"o_lora_rank": 128, "num_hash_layers": 0, "compress_ratios": [0, 0]},
    published=dict.fromkeys(
        (
            "mlp_layer_types",
            "layer_types",
            "rope_parameters",
            "compress_rates",
            "partial_rotary_factor",
        )
    )
    | {
        "num_hash_layers": 0,
        "compress_ratios": [0, 0],
        "qk_rope_head_dim": 64,
        "rope_scaling": YARN,
    },
    published_names={
        r"^model\.": "",
        "^embed_tokens": "embed",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    },
)
MIMO = Recipe(
    ROUTED
    | DENSE
    | {"num_key_value_heads": 2, "head_dim": 64, "v_head_dim": 64}
    | {"layer_types": ["full_attention"] * 2, "sliding_window": 1024}
    | {
        "rope_parameters": dict.fromkeys(
            ("full_attention", "sliding_attention"), MIMO_ROPE | {"rope_theta": 1e4}
        )
    },
    published={
        "rope_parameters": None,
        "mlp_layer_types": None,
        "auto_map": {"AutoConfig": "configuration_mimo.MiMoConfig"},
        "moe_layer_freq": [0, 1],
        "hybrid_layer_pattern": [0, 0],
        "layernorm_epsilon": 1e-5,
        "partial_rotary_factor": 0.5,
        "rope_theta": 1e4,
        "sliding_window_size": 1024,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 64,
        "swa_v_head_dim": 64,
    },
)
RECIPES = {
    "glm5_next": Recipe(
        LATENT
        | CLAMP
        | HYBRID_ATTENTION
        | {"linear_num_heads": 4, "mlp_layer_types": ["dense", "sparse"], "index_kpool": 4},
        {"vision_config": TOWER | {"projection_intermediate_size": 256}},
        HYBRID_ATTENTION
        | {
            "mhc": True,
            "mla_use_nope": True,
            "index_kpool_compress": True,
            "linear_attn_config": {
                "num_heads": 4,
                "head_dim": 128,
                "short_conv_kernel_size": 4,
                "gate_lower_bound": -5.0,
                "kda_layers": [0],
                "full_attn_layers": [1],
            },
        },
    ),
    "deepseek_v4": DEEPSEEK_V4,
    "deepseek_v41": Recipe(**vars(DEEPSEEK_V4) | {"model_class": "deepseek_v4"}),
    "glm_moe_dsa": Recipe(LATENT),
    "qwen4_exp": Recipe(
        QWEN
        | {
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
        },
        {"vision_config": TOWER | {"deepstack_visual_indexes": []}},
        HYBRID_ATTENTION | {"full_attention_interval": 2},
    ),
    "qwen3_5_moe": Recipe(
        QWEN,
        {"vision_config": TOWER | {"deepstack_visual_indexes": []}},
        {"full_attention_interval": 2},
    ),
    "qwen3_next": Recipe(QWEN | DENSE, published={"full_attention_interval": 2}),
    "glm4_moe": Recipe(
        SCALED | DENSE | {"first_k_dense_replace": 1, "head_dim": 64, "use_qk_norm": True}
    ),
    "deepseek_v3": Recipe(LATENT),
    "minimax_m2": Recipe(
        MIXTRAL
        | {
            "head_dim": 64,
            "rotary_dim": 64,
            "use_qk_norm": True,
            "use_routing_bias": True,
            "scoring_func": "sigmoid",
        }
    ),
    "minimax_m3_vl": Recipe(
        MIXTRAL
        | CLAMP
        | {
            "dense_intermediate_size": 320,
            "shared_intermediate_size": 256,
            "partial_rotary_factor": 0.5,
            "moe_layer_freq": [0, 1],
        },
        {
            "vision_config": {
                "hidden_size": 128,
                "intermediate_size": 256,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "position_embedding_type": "rope",
                "rope_mode": "3d",
                "vision_segment_max_frames": 4,
                "img_token_compression_config": {
                    "image_token_compression_method": "patch_merge",
                    "spatial_merge_size": 2,
                    "temporal_patch_size": 2,
                },
            },
            "projector_hidden_size": HIDDEN,
        },
        {
            "hidden_act": "swigluoai",
            "moe_layer_freq": [0, 1],
            "n_shared_experts": 1,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "use_gemma_norm": True,
            "use_qk_norm": True,
            "qk_norm_type": "per_head",
        },
        {r"block_sparse_moe\.(gate_proj|up_proj|down_proj|fc)": r"mlp.\1"},
    ),
    "mimo_v2_flash": MIMO,
    "mimo_v2": Recipe(**vars(MIMO) | {"model_class": "mimo_v2_flash"}),
    "mixtral": Recipe(MIXTRAL),
    "olmoe": Recipe({"num_experts": EXPERTS, "intermediate_size": WIDTH}),
}
DESCRIPTIONS = {
    "stock": {"quantization_config": {"quant_method": "exl3", "bits": 3.0, "codebook": "mul1"}},
    "experts-only": {"quantization_config": EXPERTS_ONLY},
    "rank-sliced": {"hybrid_tr3_tail": {"format": "exl3-trellis", "codebook": "mcg", "bits": 3}},
}
LAYOUTS = tuple(DESCRIPTIONS)
WITH_MTP = (
    "glm5_next",
    "deepseek_v4",
    "glm_moe_dsa",
    "qwen3_5_moe",
    "qwen3_next",
    "glm4_moe",
    "deepseek_v3",
)
# What exllamav3 makes a trellis of, outside the routed experts.
LINEAR = re.compile(
    r"(.*(\b([qkvo]|qkv)_proj|[qk]v?_[ab]_proj(_with_mqa)?|(gate|up|down)_proj|\bw[123]|in_proj_(qkvz?|z)|out_proj"
    r"|\bw(q_[ab]|kv|o_[ab])|linear_fc[12]|\.attn\.qkv|eh_proj|\bhead|lm_head))\.weight"
)


def load(folder):
    wrapped = "text_config" in read_json(folder / "config.json")
    model_class = AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


def write_source(family, folder, **changes):
    recipe = RECIPES[family]
    text = copy.deepcopy(SIZES | recipe.text | changes)
    fields = {"text_config": text, **copy.deepcopy(recipe.wrapper)} if recipe.wrapper else text
    config = AutoConfig.for_model(recipe.model_class or family, **fields)
    torch.manual_seed(0)
    model_class = AutoModelForImageTextToText if recipe.wrapper else AutoModelForCausalLM
    model = model_class.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and re.search(r"(mlp|moe)\.(gate|router)\.weight", name):
            parameter.data.normal_(std=HIDDEN**-0.5)  # some classes leave their routers zero
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # routes by token
            table.copy_(torch.rand(VOCAB, EXPERTS).topk(table.shape[1]).indices)
    model.save_pretrained(folder)


def write_family(family, layout, root, mtp=False, **changes):
    """Returns the pack, the twin that transformers loads, and the twin as it would be published.

    With `mtp` they have an MTP layer, which transformers neither saves nor loads. Its experts are
    quantized too, unless `mtp` is "source".
    """
    recipe, (twin, pack, published) = (
        RECIPES[family],
        (root / n for n in ("twin", "pack", "published")),
    )
    write_source(family, twin, **changes)
    plain = {name: it.clone() for name, it in load_file(twin / "model.safetensors").items()}
    config = read_json(twin / "config.json")
    if mtp:
        _add_mtp_layer(plain, config)
    spec, rng = model_spec(config).named_as(plain), torch.Generator().manual_seed(0)
    quantized, replaced = {}, {}
    for layer in (*spec.sparse_layers, *spec.draft_layers):
        if spec.router_name(layer) in plain and (mtp != "source" or layer in spec.sparse_layers):
            weights = _random_experts(family, layout, spec, rng)
            sliced = layout == "rank-sliced" and family != "deepseek_v41"
            quantized |= expert_tensors(spec, layer, weights, sliced=sliced)
            replaced |= _dequantized(spec, layer, weights)
    assert replaced.keys() <= plain.keys()
    source = dict(plain)
    if layout == "stock" and family == "glm5_next":
        _join_linear_attention(plain)
    for name, tensor in plain.items() if layout == "stock" else ():
        if name not in replaced and tensor.dim() == 2 and (match := LINEAR.fullmatch(name)):
            replaced[name] = _quantize_dense(match[1], tensor, plain, quantized, rng)
    for name, tensor in replaced.items():
        parts = (
            [name.replace("qkv_proj", f"{it}_proj") for it in "qkv"]
            if name not in source
            else [name]
        )
        source |= {
            part: it.clone() for part, it in zip(parts, tensor.chunk(len(parts)), strict=True)
        }
    save_tensors(twin / "model.safetensors", source)
    write_json(twin / "config.json", config)

    text = config.get("text_config") or config
    for key, value in recipe.published.items():
        text[key] = value
        if value is None:
            del text[key]
    config["model_type"] = family
    left = {
        n: it for n, it in plain.items() if n not in replaced and not _is_split_bias(n, quantized)
    }
    for folder, tensors, extras in [
        (pack, left | quantized, DESCRIPTIONS[layout]),
        (published, source, {}),
    ]:
        for pattern, replacement in recipe.published_names.items():
            tensors = {re.sub(pattern, replacement, name): it for name, it in tensors.items()}
        save_tensors(folder / "model.safetensors", tensors)
        write_json(folder / "config.json", config | extras)
        if "auto_map" in config:
            (folder / "configuration_mimo.py").write_text(MIMO_CODE)
    return pack, twin, published


def mtp_prefixes(spec):
    """Of the last layer's tensors, and of the MTP layer's."""
    return (spec.block_module(layer).rpartition(".")[0] + "." for layer in (1, 2))


def _add_mtp_layer(plain, config):
    text = config.get("text_config") or config
    text[
        "mtp_num_hidden_layers" if "qwen" in config["model_type"] else "num_nextn_predict_layers"
    ] = 1
    last, draft = mtp_prefixes(model_spec(config).named_as(plain))
    # Rolled, so that a draft which got the last layer's weights would show.
    layer = {name: it.roll(1, 0) for name, it in plain.items() if name.startswith(last)}
    plain |= {name.replace(last, draft): tensor for name, tensor in layer.items()}
    if "qwen" in config["model_type"]:
        norms, maps, draft = (
            ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"),
            {"fc": 2},
            "mtp.",
        )
    elif "v4" in config["model_type"]:
        norms, maps = ("enorm", "hnorm", "norm"), {"e_proj": 1, "h_proj": 1}
        head = {name: it.clone() for name, it in plain.items() if ".hc_head." in name}
        plain |= {
            name.replace("model.hc_head.hc_", f"{draft}hc_head_"): it for name, it in head.items()
        }
    else:
        norms, maps = ("enorm", "hnorm", "shared_head.norm"), {"eh_proj": 2}
    hidden = text["hidden_size"]
    plain |= {f"{draft}{name}.weight": (1 + 0.1 * torch.randn(hidden)).bfloat16() for name in norms}
    for name, inputs in maps.items():
        plain[f"{draft}{name}.weight"] = (0.04 * torch.randn(hidden, inputs * hidden)).bfloat16()


def load_draft(twin):
    """The twin with the MTP layer in the place of its last, and that layer's other tensors."""
    tensors, config = load_file(twin / "model.safetensors"), read_json(twin / "config.json")
    last, draft = mtp_prefixes(model_spec(config).named_as(tensors))
    own = {name.removeprefix(draft): it for name, it in tensors.items() if name.startswith(draft)}
    tensors |= {last + name: it.clone() for name, it in own.items() if last + name in tensors}
    save_tensors(twin.with_name("draft") / "model.safetensors", tensors)
    write_json(twin.with_name("draft") / "config.json", config)
    return load(twin.with_name("draft")), {name: tensor.float() for name, tensor in own.items()}


def _join_linear_attention(plain):
    """As exllamav3 stores GLM-5.3-Flash's."""
    for name in [name for name in plain if name.endswith(".q_conv1d.weight")]:
        attention = name.removesuffix("q_conv1d.weight")
        for joined, leaf in [("qkv_proj", "proj"), ("conv1d", "conv1d")]:
            parts = [plain.pop(f"{attention}{it}_{leaf}.weight") for it in "qkv"]
            plain[f"{attention}{joined}.weight"] = torch.cat(parts)


def _random_experts(family, layout, spec, rng):
    """Few encodings, since on a GPU each set of them is a build."""
    hot = {"experts-only": NVFP4, "rank-sliced": MXFP4 if "v4" in family else NVFP4}.get(layout)
    tail = Trellis(3, MCG if layout == "rank-sliced" else MUL1)
    slices = spec.width // 128 if layout == "rank-sliced" and family != "deepseek_v41" else 1
    ids, count = torch.randperm(spec.num_experts, generator=rng).tolist(), 2 if hot else 0
    groups = [random_group(ids[count:], tail, spec.hidden, spec.width, rng, slices)]
    groups += [random_group(ids[:count], hot, spec.hidden, spec.width, rng)] if hot else []
    return layer_of(spec.num_experts, spec.hidden, groups)


def _dequantized(spec, layer, weights):
    return {
        f"{spec.matrix_name(layer, expert, projection)}.weight": matrix.bfloat16()
        for group in weights.groups
        for slot, expert in enumerate(group.ids)
        for projection, matrix in zip(PROJECTIONS, group.dequantize(slot), strict=True)
    }


def _quantize_dense(module, weight, plain, quantized, rng):
    """exllamav3 stores a tower's `qkv` as three matrices, and DeepSeek-V4's `wo_a` by group."""
    parts = [module]
    if module.endswith(".attn.qkv"):
        parts = [module.removesuffix("qkv") + leaf for leaf in ("q_proj", "k_proj", "v_proj")]
        biases = plain[f"{module}.bias"].normal_(generator=rng).chunk(3)
        quantized |= {
            f"{part}.bias": bias.clone() for part, bias in zip(parts, biases, strict=True)
        }
    elif module.endswith(".wo_a"):
        parts = [f"{module}.slice.{group}" for group in range(2)]
    outputs, inputs, decoded = len(weight) // len(parts), weight.shape[1], []
    for part in parts:
        matrix = random_exl3((), padded(inputs), padded(outputs), Trellis(4, MUL1), rng)
        matrix.suh.mul_(0.6)  # as large as the weights that it replaces
        quantized |= matrix_tensors(part, matrix)
        decoded.append(matrix.dequantize(torch.bfloat16)[:outputs, :inputs])
    return torch.cat(decoded)


def _is_split_bias(name, quantized):
    return name.endswith(".qkv.bias") and name.replace(".qkv.", ".q_proj.") in quantized
