"""Trellis linears in a pack whose description calls the rest FP8, as a conversion leaves them."""

import os
from unittest import mock

import pytest
import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.models.packed_modules import places_in, stored_place
from tests.backend.models import edited_tensors
from tests.backend.test_pack_start import BLOCK_FP8, change_config
from tests.models import writers
from tests.models.stand_ins import load_draft, worker

AFTER_LOADING = "sglang.srt.layers.quantization.fp8.Fp8LinearMethod.process_weights_after_loading"
MTP_MATRIX = "mtp.layers.0.mlp.shared_expert.down_proj"
SHARED = "model.layers.1.mlp.shared_experts"
# The modules that stay FP8, the name of their scales, and those of 16 bits.
CASES = {
    "deepseek_v4": (["layers.0.attn.wo_a", "layers.1.attn.wo_a"], "scale", []),
    "glm5_next": (
        ["model.language_model.layers.1.self_attn.o_proj"],
        "weight_scale_inv",
        ["f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj", "b_proj", "wk", "visual"],
    ),
    **dict.fromkeys(
        ("glm4_moe", "deepseek_v3"),
        ([f"{SHARED}.gate_proj", f"{SHARED}.up_proj"], "weight_scale_inv", []),
    ),
    "qwen3_next": ([MTP_MATRIX], "weight_scale_inv", ["in_proj_ba", "in_proj_b", "in_proj_a"]),
}


@pytest.fixture
def pack(request, tmp_path):
    modules, scale, plain = CASES[request.param]
    # On a CPU, SGLang would widen a dense MLP to whole blocks.
    options = {"mtp": MTP_MATRIX in modules, "intermediate_size": 256}
    folder = writers.write_family(request.param, "stock", tmp_path, **options)[0]
    dense = open_checkpoint(folder).layout.dense
    with edited_tensors(folder) as tensors:
        for module in modules:
            for name in [name for name in tensors if name.startswith(f"{module}.")]:
                del tensors[name]
            shape = dense[module].shape
            tensors[f"{module}.weight"] = torch.randn(shape).to(torch.float8_e4m3fn)
            tensors[f"{module}.{scale}"] = torch.ones([-(-size // 128) for size in shape])
    rest = BLOCK_FP8 | {"modules_to_not_convert": plain}
    change_config(
        folder, quantization_config={"quant_method": "exl3", "non_routed_quantization": rest}
    )
    return folder


def method_of(model, ending):
    (layer,) = (layer for name, layer in model.named_modules() if name.endswith(ending))
    return type(layer.quant_method).__name__


@pytest.mark.in_sglang
@pytest.mark.parametrize(
    ("pack", "linears", "module"),
    [
        ("deepseek_v4", "packed", "1.self_attn.wqkv_a"),
        ("glm4_moe", "packed", f"{SHARED}.down_proj"),
        pytest.param("deepseek_v3", "decoded", f"{SHARED}.down_proj", marks=pytest.mark.thorough),
        pytest.param("deepseek_v4", "decoded", "1.self_attn.wqkv_a", marks=pytest.mark.thorough),
        pytest.param("glm5_next", "packed", "0.self_attn.qkv_proj", marks=pytest.mark.thorough),
    ],
    indirect=["pack"],
)
def test_a_module_beside_fp8_ones_gets_its_trellises(pack, linears, module):
    os.environ["LAGUNA_HYBRID_LINEARS"] = linears
    with mock.patch(AFTER_LOADING), worker(pack, "cpu") as runner:
        kind = "Packed" if linears == "packed" else "Unquantized"
        assert method_of(runner.model, module) == f"{kind}LinearMethod"


@pytest.mark.in_sglang
@pytest.mark.parametrize("pack", ["qwen3_next"], indirect=True)
def test_an_mtp_layer_stays_fp8_though_the_first_layer_is_packed(pack):
    module = MTP_MATRIX.removeprefix("mtp.")
    with mock.patch(AFTER_LOADING), worker(pack, "cpu") as runner:
        assert method_of(runner.model, module) == "PackedLinearMethod"
        draft = load_draft(runner).model
    assert method_of(draft, module) == "Fp8LinearMethod"
    assert method_of(draft, "layers.0.qkv_proj") == "PackedLinearMethod"


@pytest.mark.parametrize("pack", ["deepseek_v4"], indirect=True)
def test_a_place_tells_layers_and_namesakes_apart(pack):
    place = stored_place(open_checkpoint(pack).spec, "layers.1.attn.wq_b")
    assert place in places_in("model.layers.1.self_attn.wq_b")
    for other in ("1.self_attn.indexer.wq_b", "11.self_attn.wq_b", "1.self_attn.wo_b"):
        assert place not in places_in(f"model.layers.{other}")
