from dataclasses import replace

import torch
from safetensors.torch import load_file

from sglang_laguna.checkpoint.float4 import read_float4
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.storage.tensor_folder import TensorFolder
from sglang_laguna.testing.writers import write_dequantized, write_hybrid, write_stock


def read_matrix(base, spec, expert, projection):
    return read_float4(base, spec.matrix_name(1, expert, projection), spec.matrix_shape(projection))


def test_the_state_dict_is_what_the_hybrid_files_hold(model, tmp_path):
    mixed = replace(model, kept_layers=(2,), bf16_layers=(2,), kv_scales=(0.25, 4.0))
    write_hybrid(mixed, tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    base, layer = checkpoint.tensors, checkpoint.read_layer(1)
    stored = {name: base.read(name) for name in base.names if name.endswith(("weight", "bias"))}
    for tier in layer.groups:
        for slot, expert in enumerate(tier.ids):
            for projection, matrix in zip(
                ("gate", "up", "down"), tier.dequantize(slot), strict=True
            ):
                stored[f"model.layers.1.mlp.experts.{expert}.{projection}_proj.weight"] = matrix
    torch.testing.assert_close(stored, mixed.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert base.read("model.layers.2.self_attn.v_scale").item() == 4


def test_the_stock_twin_shares_hot_experts_and_rounds_the_tail(model, tmp_path):
    write_stock(model, tmp_path)
    base, state, hot = TensorFolder(tmp_path), model.state_dict(), model.tier_map().layers[1].hot
    for expert in range(model.num_experts):
        stored = read_matrix(base, model.spec, expert, "down").dequantize()
        exact = state[f"model.layers.1.mlp.experts.{expert}.down_proj.weight"]
        error = (stored - exact).norm() / exact.norm()
        assert error == 0 if expert in hot else 0.05 < error < 0.11
    assert not (tmp_path / "tail").exists()


def test_gate_and_up_can_share_a_global_scale(model, tmp_path):
    write_stock(replace(model, fused_global_scales=True), tmp_path)
    base = TensorFolder(tmp_path)
    for expert in range(model.num_experts):
        gate, up = (read_matrix(base, model.spec, expert, p) for p in ("gate", "up"))
        assert gate.multiplier == up.multiplier


def test_the_dequantized_checkpoint_holds_the_state_dict(model, tmp_path):
    write_dequantized(model, tmp_path, torch.bfloat16)
    stored = {k: v for path in tmp_path.glob("*.safetensors") for k, v in load_file(path).items()}
    torch.testing.assert_close(stored, model.state_dict(torch.bfloat16), rtol=0, atol=0)
