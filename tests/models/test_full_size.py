"""One layer of the largest packs, at its real size, from its files to the kernels."""

import pytest
import torch

import sglang_laguna
from sglang_laguna.formats.activation import Activation
from sglang_laguna.formats.encodings import MXFP4, Trellis
from sglang_laguna.formats.experts import layer_of
from sglang_laguna.formats.synthetic import random_group
from sglang_laguna.models.spec import model_spec
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.reports.verify import compare
from sglang_laguna.storage.files import save_tensors, write_json
from sglang_laguna.testing.packs import EXPERTS_ONLY, expert_tensors
from tests.models.published import PUBLISHED

pytestmark = pytest.mark.gpu

ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}


@pytest.mark.parametrize(("family", "hot", "bits"), [("glm5_next", 0, 4), ("deepseek_v41", 96, 3)])
def test_a_layer_meets_the_tolerance(family, hot, bits, tmp_path, device="cuda"):
    config = {"model_type": family, "quantization_config": EXPERTS_ONLY}
    config["text_config"] = PUBLISHED[family][0]["text_config"] | ONE_LAYER
    spec, rng = model_spec(config), torch.Generator(device).manual_seed(0)
    ids = torch.randperm(spec.num_experts, generator=rng, device=device).tolist()
    groups = [
        random_group(members, encoding, spec.hidden, spec.width, rng)
        for members, encoding in [(ids[:hot], MXFP4), (ids[hot:], Trellis(bits))]
    ]
    weights = layer_of(spec.num_experts, spec.hidden, groups)
    write_json(tmp_path / "config.json", config)
    save_tensors(tmp_path / "model.safetensors", expert_tensors(spec, 0, weights))
    layer = sglang_laguna.load_layer(tmp_path, 0, device)

    # Large enough for the clamp to bind.
    x = 5 * torch.randn(2048, spec.hidden, generator=rng, device=device).bfloat16()
    routes = torch.rand(len(x), spec.num_experts, generator=rng, device=device).topk(spec.top_k)
    expected = reference_moe(x, *routes, weights, MoeOptions(Activation(limit=10.0)), torch.float64)
    for rows in (1, 16, 256, len(x)):
        out = sglang_laguna.hybrid_moe(x[:rows], *(part[:rows] for part in routes), layer)
        print(check := compare(0, f"{family}, {rows} rows", out, expected[:rows]))
        assert check.passed
    assert layer.nbytes <= 1.03 * weights.nbytes
