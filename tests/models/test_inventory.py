"""What a config and the tensors' names show, without SGLang."""

import pytest

from sglang_laguna.models.inventory import ZERO_BIAS_NOTE, check_inventory
from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import read_json
from sglang_laguna.storage.tensor_folder import TensorFolder
from tests.checkpoint.packs import GOLDEN
from tests.models.published import PUBLISHED

CONFIG = read_json(GOLDEN / "packs/glm4-mcg/config.json")
NAMES = list(TensorFolder(GOLDEN / "packs/glm4-mcg").names)


@pytest.mark.parametrize(
    "word",
    [
        "embed_tokens",
        "lm_head",
        "model.layers.0",
        "model.layers.1.self_attn.k_proj",
        "model.layers.1.mlp.shared_experts.down_proj",
        "model.layers.1.mlp.gate.e_score_correction_bias",
    ],
)
def test_a_missing_tensor_is_named(refused, word):
    with refused("lacks a tensor of", word):
        check_inventory(model_spec(CONFIG), [name for name in NAMES if word not in name])


def test_a_tied_head_and_an_mtp_layer_that_the_config_omits_are_no_faults():
    names = [name for name in NAMES if "lm_head" not in name] + ["model.layers.2.eh_proj.weight"]
    config = CONFIG | {"tie_word_embeddings": True, "num_nextn_predict_layers": 0}
    assert check_inventory(model_spec(config), names) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 1, "num_nextn_predict_layers": 0}, "beyond config.json's 1 layers"),
        ({"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, "beyond config.json's 1 layers"),
        ({"first_k_dense_replace": 2}, "makes layer 1 dense"),
    ],
)
def test_a_config_that_would_drop_part_of_the_model_is_refused(refused, change, cause):
    with refused("model.layers.1.", cause):
        check_inventory(model_spec(CONFIG | change), NAMES)


def test_minimax_m2_without_its_router_bias_gets_a_note():
    spec = model_spec(CONFIG | {"model_type": "minimax_m2"})
    routers = [spec.router_name(layer) for layer in range(spec.num_layers)]
    names = ["model.embed_tokens.weight", "lm_head.weight", *routers]
    assert check_inventory(spec, names) == [ZERO_BIAS_NOTE]
    biases = [name.replace("gate.weight", "e_score_correction_bias") for name in routers]
    assert check_inventory(spec, names + biases) == []


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"head_dim": 3 * 10**8}, "head_dim"),
        ({"num_labels": "300000000"}, "num_labels"),
        ({"vocab_size": 1e12}, "vocab_size"),
        ({"text_config": {"num_key_value_heads": 10**8}}, "text_config.num_key_value_heads"),
        ({"vision_config": {"depth": 10**8}}, "vision_config.depth"),
    ],
)
def test_an_absurd_size_is_refused(refused, change, key):
    with refused(f"{key} is", "at most"):
        model_spec(CONFIG | change)


def with_limit(family, limit):
    config = PUBLISHED[family][0]
    return model_spec(config.get("text_config", config) | {"model_type": family, **limit})


def test_a_swiglu_limit_of_zero_is_none_only_where_the_models_own_code_says_so(refused):
    assert with_limit("deepseek_v4", {"swiglu_limit": 0}).activation(0).limit is None
    for family, limit in [("deepseek_v4", -1), ("glm5_next", 0), ("minimax_m3_vl", 0)]:
        with refused("swiglu_limit", "positive"):
            with_limit(family, {"swiglu_limit": limit})
