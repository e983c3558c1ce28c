"""`load_linear` and `packed_linear`, against weights that our reader did not decode."""

import pytest
import torch

import sglang_laguna
from sglang_laguna.testing.tolerance import OVERALL_LIMIT
from tests.checkpoint import packs

OUT = "model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_product_has_the_bias_and_no_padding(device, tmp_path):
    pack = packs.experts_only(vocab_size=600, head_dim=16)
    head = pack.trellis("lm_head", "mul1/6", 640, packs.HIDDEN)[:600]
    out = pack.trellis(OUT, "mcg/4", packs.HIDDEN, 256)[:, :192]
    bias = pack.tensors["lm_head.bias"] = (torch.randn(640) * head.norm(dim=1).mean()).half()
    folder = pack.write(tmp_path)
    for name, weight, added in [("lm_head", head, bias[:600]), (OUT, out, 0)]:
        linear = sglang_laguna.load_linear(folder, name, device)
        assert (linear.outputs, linear.inputs) == weight.shape
        x = torch.randn(2, 3, linear.inputs).bfloat16()
        found = sglang_laguna.packed_linear(x.to(device), linear)
        expected = x.double() @ weight.double().T + added
        assert (found.dtype, found.shape) == (x.dtype, expected.shape)
        assert (found.cpu() - expected).norm() < OVERALL_LIMIT * expected.norm()


def test_a_wrong_name_or_input_is_refused():
    folder = packs.GOLDEN / "packs/qwen3-mixed"
    with pytest.raises(sglang_laguna.LagunaError, match=f"not a trellis.*The nearest is {OUT}"):
        sglang_laguna.load_linear(folder, f"{OUT}.weight", "cpu")
    linear = sglang_laguna.load_linear(folder, OUT, "cpu")
    with pytest.raises(sglang_laguna.LagunaError, match="256"):
        sglang_laguna.packed_linear(torch.ones(1, 128), linear)
