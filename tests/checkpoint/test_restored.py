"""16-bit matrices as exllamav3 saves them, and FP8 heads, reach SGLang as the source's."""

import pytest
import torch
from torch.nn.functional import pad

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from tests.checkpoint import packs
from tests.checkpoint.packs import EXPERTS, HIDDEN

LAYER = "model.layers.0"
LATENT = f"{LAYER}.self_attn.kv_a_proj_with_mqa"
BY_EXLLAMAV3 = {"quant_method": "exl3", "version": "1.7.4"}


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


def given(folder, tensors, described=BY_EXLLAMAV3, has_linears=True, **config):
    """What SGLang's loader gets of `tensors`."""
    pack = packs.experts_only(config.pop("width", 128), **config)
    pack.config["quantization_config"] = described
    if has_linears:
        pack.trellis(f"{LAYER}.self_attn.q_proj", "mul1/4", 128, HIDDEN)
    pack.tensors |= tensors
    checkpoint = open_checkpoint(pack.write(folder))
    names = [name for name in checkpoint.layout.other_names if name != "model.norm.weight"]
    found = dict(checkpoint.tensors.stream(names, mapped=True))
    assert all(checkpoint.tensors.info(n)[:2] == (it.dtype, it.shape) for n, it in found.items())
    return found


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_padding_is_trimmed_on_either_side(tmp_path):
    down = f"{LAYER}.mlp.shared_expert.down_proj.weight"
    source = {f"{LATENT}.weight": draw(576, HIDDEN), f"{LATENT}.bias": draw(576)}
    source |= {down: draw(HIDDEN, 200), "lm_head.weight": draw(500, HIDDEN)}
    padded = {
        name: pad(it, [amount for size in it.shape[::-1] for amount in (0, -size % 128)])
        for name, it in source.items()
    }
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "shared_expert_intermediate_size": 200}
    for stored in (padded, source):
        assert_equal(given(tmp_path, stored, vocab_size=500, **sizes), source)


def test_weights_are_never_taken_for_padding(tmp_path, refused):
    stored = {"lm_head.weight": draw(512, HIDDEN)}
    assert_equal(given(tmp_path, stored, vocab_size=500), stored)
    stored["lm_head.weight"][501:] = 0
    with refused("lm_head.weight has weights beyond config.json's [500, 256]"):
        given(tmp_path, stored, vocab_size=500)


def test_slices_are_joined(tmp_path, refused):
    mlp = f"{LAYER}.mlp.shared_expert"
    up, down = draw(300, HIDDEN), draw(HIDDEN, 300)
    stored = {}
    for name, whole, axis in [("up", pad(up, (0, 0, 0, 84)), 0), ("down", pad(down, (0, 84)), 1)]:
        for number, part in enumerate(whole.chunk(3, axis)):
            stored[f"{mlp}.{name}_proj.slice.{number}.weight"] = part.contiguous()
    expected = {f"{mlp}.up_proj.weight": up, f"{mlp}.down_proj.weight": down}
    assert_equal(given(tmp_path, stored, shared_expert_intermediate_size=300), expected)
    del stored[lost := f"{mlp}.up_proj.slice.1.weight"]
    with refused(f"{lost}' is missing"):
        given(tmp_path, stored, shared_expert_intermediate_size=300)


def test_a_towers_three_projections_are_fused_again(tmp_path):
    fused = {"weight": draw(384, 128), "bias": draw(384)}
    stored = {
        f"visual.blocks.0.attn.{letter}_proj.{kind}": part
        for kind, whole in fused.items()
        for letter, part in zip("qkv", whole.chunk(3), strict=True)
    }
    expected = {f"visual.blocks.0.attn.qkv.{kind}": whole for kind, whole in fused.items()}
    assert_equal(given(tmp_path, stored, model_type="mimo_v2"), expected)


def test_mimos_folds_are_undone_only_where_exllamav3_made_them(tmp_path):
    sizes = {"head_dim": 192, "v_head_dim": 128, "attention_value_scale": 0.5}
    sizes |= {"num_key_value_heads": 2, "model_type": "mimo_v2"}
    values, out = (f"model.mtp.layers.0.self_attn.{letter}_proj.weight" for letter in "vo")
    source = {values: draw(256, HIDDEN), out: 2 * draw(HIDDEN, 1536)}
    heads = pad(source[values].view(2, 128, HIDDEN), (0, 0, 0, 64)).flatten(0, 1)
    stored = {values: heads, out: source[out] / 2}
    assert_equal(given(tmp_path, stored, **sizes), source)
    assert_equal(given(tmp_path, stored, has_linears=False, **sizes), source)
    assert_equal(given(tmp_path, source, packs.EXL3, **sizes), source)
    copied = {name: tensor.bfloat16() for name, tensor in source.items()}
    assert_equal(given(tmp_path, copied, **sizes), copied)


@pytest.mark.parametrize("has_linears", [True, False])
@pytest.mark.parametrize("divisor", [1, 128])
def test_a_layer_of_16_bit_experts_loses_its_padding_and_its_factor(tmp_path, divisor, has_linears):
    source, stored = {}, {}
    for expert in range(EXPERTS):
        gate, up, down = (
            f"model.layers.1.mlp.experts.{expert}.{p}.weight" for p in packs.PROJECTIONS
        )
        matrix = 1 + draw(96, HIDDEN).abs()  # so that no quotient is subnormal
        source |= {gate: matrix, up: -matrix, down: matrix.T}
        wide = pad(matrix, (0, 0, 0, 32))
        stored |= {gate: wide, up: -wide / divisor, down: wide.T.contiguous()}
    sizes = {"width": 96, "num_hidden_layers": 2, "mlp_layer_types": ["sparse"] * 2}
    found = given(tmp_path, stored, has_linears=has_linears, model_type="laguna", **sizes)
    assert_equal(found, source)


@pytest.mark.parametrize("rest", [None, {"quant_method": "deepseek_v4_fp8"}])
@pytest.mark.parametrize("suffix", ["weight_scale", "scale"])
def test_an_mxfp8_head_gets_its_scales(tmp_path, rest, suffix):
    codes = (100 * draw(64, HIDDEN)).to(torch.float8_e4m3fn)
    exponents = torch.arange(64 * 8).view(64, 8) % 5 + 112
    stored = {"lm_head.weight": codes, f"lm_head.{suffix}": exponents.byte()}
    head = codes.double() * (2.0 ** (exponents - 127)).repeat_interleave(32, 1)
    described = packs.EXL3 | {"non_routed_quantization": rest}
    assert_equal(given(tmp_path, stored, described), {"lm_head.weight": head.bfloat16()})
