import pytest

from sglang_laguna.models.spec import model_spec

SIZES = {"num_hidden_layers": 4, "hidden_size": 1024, "num_experts_per_tok": 8}
LAGUNA = SIZES | {"model_type": "laguna", "num_experts": 32, "moe_intermediate_size": 512}
QWEN = LAGUNA | {"model_type": "qwen3_moe", "intermediate_size": 6144}
GRANITE = SIZES | {"model_type": "granitemoe", "num_local_experts": 32, "intermediate_size": 512}


@pytest.mark.parametrize(
    ("config", "sparse", "block"),
    [
        (LAGUNA, (1, 2, 3), "mlp"),
        (LAGUNA | {"mlp_layer_types": ["dense", "sparse", "dense", "sparse"]}, (1, 3), "mlp"),
        (QWEN, (0, 1, 2, 3), "mlp"),
        (QWEN | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}, (3,), "mlp"),
        (GRANITE, (0, 1, 2, 3), "block_sparse_moe"),
    ],
)
def test_sizes_and_names(config, sparse, block):
    spec = model_spec(config)
    assert (spec.num_experts, spec.hidden, spec.width) == (32, 1024, 512)
    assert spec.sparse_layers == sparse
    prefix = f"model.layers.3.{block}.experts.17.up_proj"
    assert spec.matrix_name(3, 17, "up") == prefix
    assert spec.parse(f"{prefix}.weight_scale_2") == (3, 17, "up", "weight_scale_2")
    for other in ("shared_expert.up_proj.weight", "experts.e_score_correction_bias"):
        assert spec.parse(f"model.layers.3.{block}.{other}") is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt_oss"}, "one of laguna, qwen3_moe, granitemoe"),
        ({"hidden_act": "gelu"}, "only silu"),
        ({"hidden_size": 704}, "a multiple of 128"),
        ({"num_experts": 10**12}, "num_experts is 1000000000000"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"hidden_size": None}, "hidden_size is missing"),
    ],
)
def test_a_model_that_we_cannot_serve_is_refused(refused, change, cause):
    with refused(cause):
        model_spec(LAGUNA | change)


def sizes(layers, hidden, top_k, **more):
    return {"num_hidden_layers": layers, "hidden_size": hidden, "num_experts_per_tok": top_k} | more


def routed(experts, width, **more):
    return {"n_routed_experts": experts, "moe_intermediate_size": width} | more


# The keys that we read, as in copies of the published configs; then the experts, the width, the
# first sparse layer, and a tensor of the MTP layer or else of the last.
PUBLISHED = {
    "glm5_next": (  # GLM-5.3-Flash
        {
            "text_config": sizes(
                45,
                4096,
                8,
                **routed(
                    288,
                    2048,
                    first_k_dense_replace=3,
                    swiglu_limit=10.0,
                    num_nextn_predict_layers=1,
                ),
            )
        },
        (288, 2048, 3, (10, 1, 0)),
        (45, "model.language_model.layers.45.mlp.experts.0.gate_proj.weight"),
    ),
    "deepseek_v41": (  # DeepSeek-V4.1-Flash
        {
            "text_config": sizes(
                40,
                5120,
                6,
                **routed(
                    384,
                    2304,
                    swiglu_limit=10.0,
                    num_nextn_predict_layers=3,
                    dspark_n_routed_experts=128,
                ),
            )
        },
        (384, 2304, 0, (10, 1, 0)),
        (42, "mtp.2.ffn.experts.0.w1.weight"),
    ),
    "glm_moe_dsa": (  # GLM-5.1
        sizes(
            78,
            6144,
            8,
            **routed(
                256, 2048, first_k_dense_replace=3, moe_layer_freq=1, num_nextn_predict_layers=1
            ),
        ),
        (256, 2048, 3, (None, 1, 0)),
        (78, "model.layers.78.mlp.experts.0.gate_proj.weight"),
    ),
    "qwen4_exp": (  # Qwen3.8-Flash-Next
        {
            "text_config": sizes(
                48, 2560, 10, num_experts=512, moe_intermediate_size=640, mtp_num_hidden_layers=1
            )
        },
        (512, 640, 0, (None, 1, 0)),
        (48, "mtp.layers.0.mlp.experts.0.gate_proj.weight"),
    ),
    "minimax_m3_vl": (  # MiniMax-M3.1-Flash
        {
            "text_config": sizes(
                60,
                6144,
                4,
                num_local_experts=128,
                intermediate_size=3072,
                hidden_act="swigluoai",
                moe_layer_freq=[0] * 3 + [1] * 57,
                swiglu_alpha=1.702,
                swiglu_limit=7.0,
            )
        },
        (128, 3072, 3, (7, 1.702, 1)),
        (59, "language_model.model.layers.59.block_sparse_moe.experts.0.w1.weight"),
    ),
    "mimo_v2_flash": (
        sizes(48, 4096, 8, **routed(256, 2048, moe_layer_freq=[0] + [1] * 47)),
        (256, 2048, 1, (None, 1, 0)),
        (47, "model.layers.47.mlp.experts.0.gate_proj.weight"),
    ),
    "minimax_m2": (  # MiniMax-M2.5
        sizes(62, 3072, 8, num_local_experts=256, intermediate_size=1536, num_mtp_modules=3),
        (256, 1536, 0, (None, 1, 0)),
        (61, "model.layers.61.block_sparse_moe.experts.0.w1.weight"),
    ),
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_published_configs(family):
    config, expected, (layer, name) = PUBLISHED[family]
    spec = model_spec(config | {"model_type": family})
    assert (spec.num_experts, spec.width, spec.sparse_layers[0], spec.activation) == expected
    assert spec.parse(name) == (layer, 0, "gate", "weight")
    assert layer == (*spec.sparse_layers, *spec.draft_layers)[-1]
    assert spec.experts_in(layer) == (128 if family == "deepseek_v41" else spec.num_experts)
    assert [at for at in range(48) if spec.family.may_divide_up(at)] == [47] * ("mimo" in family)
