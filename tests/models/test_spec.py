import pytest

from sglang_laguna.models.spec import model_spec
from tests.models.published import PUBLISHED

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
        ({"model_type": "llama4"}, "one of laguna, qwen3_moe, granitemoe"),
        ({"hidden_act": "gelu"}, "only silu"),
        ({"hidden_size": 700}, "a multiple of 32"),
        ({"num_experts": 10**12}, "num_experts is 1000000000000"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"hidden_size": None}, "hidden_size is missing"),
    ],
)
def test_a_model_that_we_cannot_serve_is_refused(refused, change, cause):
    with refused(cause):
        model_spec(LAGUNA | change)


@pytest.mark.parametrize("family", PUBLISHED)
def test_published_configs(family):
    config, expected, (layer, matrix) = PUBLISHED[family]
    spec = model_spec(config | {"model_type": family})
    assert (spec.num_experts, spec.width, spec.sparse_layers[0], spec.activation(3)) == expected
    assert spec.parse(f"{matrix}.weight") == (layer, 0, "gate", "weight")
    assert layer == (*spec.sparse_layers, *spec.draft_layers)[-1]
    assert spec.experts_in(layer) == (128 if family == "deepseek_v41" else spec.num_experts)
    assert [at for at in range(48) if spec.family.may_divide_up(at)] == [47] * ("mimo" in family)


@pytest.mark.parametrize("flags", [[0, 1], ["0", "1"], [False, True]])
def test_layer_flags_and_counts_may_be_spelled_as_text(flags):
    config = {"model_type": "mimo_v2", **PUBLISHED["mimo_v2"][0], "num_hidden_layers": 2}
    spec = model_spec(config | {"moe_layer_freq": flags, "num_nextn_predict_layers": "0"})
    assert (spec.sparse_layers, spec.draft_layers) == ((1,), ())


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_5_moe", "qwen4_exp"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_qwens_wrapper_decides_whether_the_head_is_tied(model_type, is_tied):
    text = QWEN | {"tie_word_embeddings": not is_tied}
    config = {"model_type": model_type, "tie_word_embeddings": is_tied, "text_config": text}
    assert model_spec(config).ties_head == is_tied
