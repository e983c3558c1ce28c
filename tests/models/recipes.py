"""The config of a small model of each family, for transformers and as it is published."""

from dataclasses import dataclass, field, replace
from importlib.metadata import version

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
# MiMo-V2 and Step bring their own config classes, without which SGLang cannot read them.
CONFIG_CODE = """from transformers import PretrainedConfig
class OwnConfig(PretrainedConfig):
    pass
"""
SPARSE_ATTENTION = {
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1],
        "sparse_disable_index_value": [0, 1],
        "sparse_num_index_heads": 1,
        "sparse_index_dim": 128,
        "sparse_block_size": 128,
        "sparse_topk_blocks": 16,
        "sparse_init_block": 0,
        "sparse_local_block": 1,
    }
}
INTERLEAVED_ROPE = {"mrope_interleaved": True, "mrope_section": [24, 20, 20]}
IMAGE_TOKENS = {"vision_start_token_id": 496, "vision_end_token_id": 497}
IMAGE_TOKENS |= {"image_token_id": 498, "video_token_id": 499}
# Queries grow from the ninth position on.
MISTRAL_ROPE = {"rope_theta": 1e4, "factor": 1.0, "original_max_position_embeddings": 8}
MISTRAL_ROPE |= {"llama_4_scaling_beta": 0.5}
MIMO_ROPE = {"rope_type": "default", "partial_rotary_factor": 0.5}


@dataclass(frozen=True)
class Recipe:
    text: dict
    wrapper: dict | None = None
    # What published checkpoints have, and transformers' saved ones lack or spell otherwise.
    # `None` takes a key away.
    published: dict = field(default_factory=dict)
    published_names: dict = field(default_factory=dict)
    misnamed: dict = field(default_factory=dict)  # what transformers saves, but cannot load
    architecture: str | None = None  # where the published one is not transformers'
    model_class: str | None = None  # where transformers has only a sibling's
    siblings_only: tuple[str, ...] = ()  # how the names of tensors that only the sibling has begin
    published_tower: dict = field(default_factory=dict)  # as `published`, for `vision_config`
    brings_code: bool = False
    unwrapped: bool = False  # the published config is the sibling's text config
    wrapper_type: str | None = None  # where the family is only the text model's
    varied: str = "$^"  # the tensors that transformers starts at one value, which would hide them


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
    | {"num_key_value_heads": 2, "head_dim": 128, "v_head_dim": 64}
    | {"layer_types": ["full_attention"] * 2, "sliding_window": 1024}
    | {
        "rope_parameters": dict.fromkeys(
            ("full_attention", "sliding_attention"), MIMO_ROPE | {"rope_theta": 1e4}
        )
    },
    published={
        "rope_parameters": None,
        "mlp_layer_types": None,
        "moe_layer_freq": [0, 1],
        "hybrid_layer_pattern": [0, 0],
        "layernorm_epsilon": 1e-5,
        "partial_rotary_factor": 0.5,
        "rope_theta": 1e4,
        "sliding_window_size": 1024,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 128,
        "swa_v_head_dim": 64,
    },
    brings_code=True,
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
    "deepseek_v41": Recipe(
        **vars(DEEPSEEK_V4) | {"model_class": "deepseek_v4", "siblings_only": ("hc_head_",)}
    ),
    "glm_moe_dsa": Recipe(LATENT),
    "qwen4_exp": Recipe(
        QWEN
        | {
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
            # Left out, it is 1 to transformers and 0.25 to SGLang.
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.25,
            },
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
        | SPARSE_ATTENTION
        | {
            # One rank's share of the published heads at TP4.
            "num_attention_heads": 16,
            "num_key_value_heads": 1,
            "dense_intermediate_size": 320,
            "shared_intermediate_size": WIDTH,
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
        SPARSE_ATTENTION
        | {
            "layer_types": None,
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
    "qwen3_5_moe_text": Recipe(QWEN, published={"full_attention_interval": 2}),
    "deepseek_v32": Recipe(LATENT),
    "glm4_moe_lite": Recipe(LATENT | {"mlp_layer_types": ["dense", "sparse"]}),
    "kimi_k2": Recipe(LATENT, model_class="deepseek_v3"),
    "kimi_k25": Recipe(
        LATENT,
        {
            "vision_config": {
                "hidden_size": 128,
                "intermediate_size": 256,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "text_hidden_size": HIDDEN,
                "vt_hidden_size": 128,
            },
            "projection_hidden_size": 128,
            "tie_word_embeddings": False,
        },
        architecture="KimiK25ForConditionalGeneration",
        misnamed={
            r"\.model\.blocks\.": ".model.layers.",
            r"^model\.mm_projector": "mm_projector",
            r"encoder\.patch_embed": "patch_embed",
        },
    ),
}
STEP = Recipe(
    DENSE
    | {"n_routed_experts": EXPERTS, "moe_intermediate_size": WIDTH, "share_expert_dim": 192}
    | {"head_dim": 128, "num_key_value_heads": 2, "num_sliding_attention_heads": 6}
    | {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 1024}
    | {"mlp_layer_types": ["dense", "sparse"], "moe_router_scaling_factor": 3.0}
    | {"swiglu_limits": [0.0, 0.5], "swiglu_limits_shared": [0.0, 0.0]},
    {
        "vision_config": {
            "hidden_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "mlp_ratio": 2.0,
            "image_size": 56,
        },
        "image_token_id": 499,
    },
    dict.fromkeys(
        (
            *("rope_parameters", "mlp_layer_types", "per_layer_config", "n_routed_experts"),
            *("num_local_experts", "num_experts_per_tok", "num_key_value_heads"),
        )
    )
    | {"moe_num_experts": EXPERTS, "moe_top_k": 2, "moe_layers_enum": "1"}
    | {"num_attention_groups": 2, "rope_theta": [1e4] * 2, "partial_rotary_factors": [1.0] * 2}
    | {"attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2}}
    | dict.fromkeys(("need_fp32_gate", "use_moe_router_bias", "use_head_wise_attn_gate"), True),
    published_tower={"width": 128, "layers": 1, "heads": 2, "rope_parameters": None},
    varied="e_score_correction_bias",
    brings_code=True,
)
RECIPES |= {
    "qwen3_vl_moe": Recipe(
        {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "head_dim": 128}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | INTERLEAVED_ROPE},
        {"vision_config": TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}}
        | IMAGE_TOKENS,
        {"num_experts": EXPERTS, "num_local_experts": None, "norm_topk_prob": True},
    ),
    "step3p5": replace(
        STEP,
        architecture="Step3p5ForCausalLM",
        model_class="step3p7",
        siblings_only=("vision_model.", "vit_large_projector."),
        unwrapped=True,
    ),
    "step3p7": STEP,
    # Neither of its sizes is a multiple of 128, as in the published models.
    "gpt_oss": Recipe(
        MIXTRAL
        | {
            "swiglu_limit": 7.0,
            "hidden_size": 320,
            "intermediate_size": 320,
            "sliding_window": 128,
        },
        varied=r"bias$|sinks",
    ),
    "gemma4": Recipe(
        DENSE
        | {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
        | {"moe_intermediate_size": 320, "hidden_size_per_layer_input": 0, "head_dim": 64}
        | {"attention_k_eq_v": True, "global_head_dim": 128, "num_global_key_value_heads": 2}
        | {"layer_types": ["sliding_attention", "full_attention"]},
        {
            "vision_config": {
                "hidden_size": 128,
                "intermediate_size": 208,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "position_embedding_size": 64,
                "standardize": True,
            }
        },
        {"per_layer_config": None, "num_experts_per_tok": None}
        | {"global_head_dim": 128, "num_global_key_value_heads": 2},
        varied=r"layer_scalar|router\.(per_expert_)?scale",
    ),
    "nemotron_h": Recipe(
        SCALED
        | DENSE
        | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": 4}
        | {"moe_intermediate_size": 320, "moe_shared_expert_intermediate_size": 192}
        | {"moe_latent_size": 128, "mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 8}
        | {"rescale_prenorm_residual": False},
        published=dict.fromkeys(("layers_block_type", "layer_types", "mtp_layers_block_type"))
        | {"hybrid_override_pattern": "ME*-", "time_step_limit": None},
        varied="e_score_correction_bias",
    ),
    "hy_v3": Recipe(
        DENSE | {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "head_dim": 64},
        published={"mlp_layer_types": None, "first_k_dense_replace": 1}
        | {"route_norm": True, "qk_norm": True},
        varied="e_score_correction_bias",
    ),
    "mistral4": Recipe(
        {"model_type": "mistral4", "n_routed_experts": EXPERTS, "moe_intermediate_size": WIDTH}
        | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 256}
        # Triton attention cannot decode with the published 256.
        | {"kv_lora_rank": 512, "rope_parameters": YARN | MISTRAL_ROPE},
        {
            "vision_config": {
                "hidden_size": 128,
                "intermediate_size": 256,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "head_dim": 64,
            },
            "tie_word_embeddings": False,
        },
        wrapper_type="mistral3",
    ),
}
RECIPES["qwen4_moe"] = replace(RECIPES["qwen4_exp"], model_class="qwen4_exp")
# Those that the installed SGLang has no class for.
TOO_NEW = {"qwen4_moe"} if version("sglang").startswith("0.") else set()
SERVED = [family for family in RECIPES if family not in TOO_NEW]
WITH_MTP = (
    "glm5_next",
    "deepseek_v4",
    "glm_moe_dsa",
    "qwen3_5_moe",
    "qwen3_next",
    "glm4_moe",
    "deepseek_v3",
    "qwen4_exp",
    "deepseek_v41",
    "glm4_moe_lite",
    "deepseek_v32",
    "hy_v3",
)
