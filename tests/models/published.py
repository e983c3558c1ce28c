"""The keys that we read, as public copies of the published configs have them.

After each config come the experts, the width, the first sparse layer and the activation; then the
last layer, counting MTP's, and a matrix of it.
"""

from sglang_laguna.formats.activation import Activation

SILU, CLAMPED = Activation(), Activation(limit=10)
MTP = {"num_nextn_predict_layers": 1}
LIMIT = {"swiglu_limit": 10.0}
DSPARK = {"dspark_target_layer_ids": [40, 41, 42]}
THREE_DENSE = {"first_k_dense_replace": 3}


def sizes(layers, hidden, top_k):
    return {"num_hidden_layers": layers, "hidden_size": hidden, "num_experts_per_tok": top_k}


def routed(experts, width):
    return {"n_routed_experts": experts, "moe_intermediate_size": width}


def qwen(experts, width):
    return {"num_experts": experts, "moe_intermediate_size": width}


def local(experts, width):
    return {"num_local_experts": experts, "intermediate_size": width}


GLM_5_3_FLASH = sizes(45, 4096, 8) | routed(288, 2048) | THREE_DENSE | LIMIT | MTP
V4_1_FLASH = sizes(40, 5120, 6) | routed(384, 2304) | LIMIT
V4_1_FLASH |= {"num_nextn_predict_layers": 3, "dspark_n_routed_experts": 128}
M3_1_FLASH = sizes(60, 6144, 4) | local(128, 3072) | {"moe_layer_freq": [0] * 3 + [1] * 57}
M3_1_FLASH |= {"hidden_act": "swigluoai", "swiglu_alpha": 1.702, "swiglu_limit": 7.0}

PUBLISHED = {
    "glm5_next": (
        {"text_config": GLM_5_3_FLASH},
        (288, 2048, 3, CLAMPED),
        (45, "model.language_model.layers.45.mlp.experts.0.gate_proj"),
    ),
    "deepseek_v4": (  # V4-Flash-DSpark
        sizes(43, 4096, 6) | routed(256, 2048) | LIMIT | MTP | DSPARK,
        (256, 2048, 0, CLAMPED),
        (45, "mtp.2.ffn.experts.0.w1"),
    ),
    "deepseek_v41": (
        {"text_config": V4_1_FLASH},
        (384, 2304, 0, CLAMPED),
        (42, "mtp.2.ffn.experts.0.w1"),
    ),
    "glm_moe_dsa": (  # GLM-5.1
        sizes(78, 6144, 8) | routed(256, 2048) | THREE_DENSE | MTP | {"moe_layer_freq": 1},
        (256, 2048, 3, SILU),
        (78, "model.layers.78.mlp.experts.0.gate_proj"),
    ),
    "qwen4_exp": (  # Qwen3.8-Flash-Next
        {"text_config": sizes(48, 2560, 10) | qwen(512, 640) | {"mtp_num_hidden_layers": 1}},
        (512, 640, 0, SILU),
        (48, "mtp.layers.0.mlp.experts.0.gate_proj"),
    ),
    "qwen3_5_moe": (  # Qwen3.5-122B-A10B
        {"text_config": sizes(48, 3072, 8) | qwen(256, 1024) | {"mtp_num_hidden_layers": 1}},
        (256, 1024, 0, SILU),
        (48, "mtp.layers.0.mlp.experts.0.gate_proj"),
    ),
    "qwen3_5_moe_text": (  # a Qwen3.5-35B-A3B that was pruned to half its experts
        sizes(40, 2048, 8) | qwen(128, 512) | {"mtp_num_hidden_layers": 1},
        (128, 512, 0, SILU),
        (40, "mtp.layers.0.mlp.experts.0.gate_proj"),
    ),
    "qwen3_next": (  # Qwen3-Next-80B-A3B
        sizes(48, 2048, 10) | qwen(512, 512) | {"intermediate_size": 5120},
        (512, 512, 0, SILU),
        (48, "mtp.layers.0.mlp.experts.0.gate_proj"),
    ),
    "glm4_moe": (  # GLM-4.5-Air
        sizes(46, 4096, 8) | routed(128, 1408) | MTP | {"first_k_dense_replace": 1},
        (128, 1408, 1, SILU),
        (46, "model.layers.46.mlp.experts.0.gate_proj"),
    ),
    "deepseek_v3": (  # V3.1
        sizes(61, 7168, 8) | routed(256, 2048) | THREE_DENSE | MTP | {"moe_layer_freq": 1},
        (256, 2048, 3, SILU),
        (61, "model.layers.61.mlp.experts.0.gate_proj"),
    ),
    "minimax_m2": (  # M2.5
        sizes(62, 3072, 8) | local(256, 1536) | {"num_mtp_modules": 3},
        (256, 1536, 0, SILU),
        (61, "model.layers.61.block_sparse_moe.experts.0.w1"),
    ),
    "minimax_m3_vl": (
        {"text_config": M3_1_FLASH},
        (128, 3072, 3, Activation(limit=7, sharpness=1.702, offset=1)),
        (59, "language_model.model.layers.59.block_sparse_moe.experts.0.w1"),
    ),
    "mimo_v2_flash": (
        sizes(48, 4096, 8) | routed(256, 2048) | {"moe_layer_freq": [0] + [1] * 47},
        (256, 2048, 1, SILU),
        (47, "model.layers.47.mlp.experts.0.gate_proj"),
    ),
    "mimo_v2": (  # the one with 70 layers
        sizes(70, 6144, 8) | routed(384, 2048) | {"moe_layer_freq": [0] + [1] * 69},
        (384, 2048, 1, SILU),
        (69, "model.layers.69.mlp.experts.0.gate_proj"),
    ),
    "olmoe": (  # 1B-7B, from other projects' excerpts of its config
        sizes(16, 2048, 8) | {"num_experts": 64, "intermediate_size": 1024},
        (64, 1024, 0, SILU),
        (15, "model.layers.15.mlp.experts.0.gate_proj"),
    ),
    "mixtral": (  # 8x7B
        sizes(32, 4096, 2) | local(8, 14336),
        (8, 14336, 0, SILU),
        (31, "model.layers.31.block_sparse_moe.experts.0.w1"),
    ),
}
