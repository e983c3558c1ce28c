"""What `fit` counts for the linear layers outside the routed experts."""

import os

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.models.families import FAMILIES
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.writers import write_config, write_dequantized
from tests.backend.test_fit import PACKS, fit
from tests.models.hollow import full_config, write_hollow_pack

pytestmark = pytest.mark.in_sglang

EXPERT_COUNTS = ("num_local_experts", "n_routed_experts", "num_experts")
FEW_EXPERTS = 2  # their bytes are scaled up, since a whole header takes seconds


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_still_decoded_adds_at_most_3_percent_to_a_full_size_pack(family, tmp_path):
    write_hollow_pack(family, tmp_path, FEW_EXPERTS)
    (experts,) = (it for key, it in full_config(family).items() if key in EXPERT_COUNTS)
    stored = (tmp_path / "model.safetensors").stat().st_size

    def growth():
        report = fit(tmp_path, "--gpu-gib 1000")
        left_out = report["caches"][0]["expert_bytes"] * (experts / FEW_EXPERTS - 1)
        return report["decoding_adds_bytes"] / (stored + left_out), report["other_bytes"]

    packed, packed_bytes = growth()
    os.environ["LAGUNA_HYBRID_LINEARS"] = "decoded"
    decoded, decoded_bytes = growth()
    print(f"GROWTH {family}: {packed:.2%} packed, {decoded:.2%} decoded")
    assert 0 <= packed <= 0.03
    assert packed < decoded and packed_bytes < decoded_bytes


def test_packed_linears_take_their_stored_bytes_and_decoded_ones_two_a_weight():
    pack = PACKS / "qwen3-mixed"
    tensors = load_file(pack / "model.safetensors")
    trellises = [it for name, it in tensors.items() if "trellis" in name and "experts" not in name]
    packed = fit(pack, "--gpu-gib 24")
    os.environ["LAGUNA_HYBRID_LINEARS"] = "decoded"
    decoded = fit(pack, "--gpu-gib 24")
    weights = 256 * (2 * 768 + 500)  # two layers' attention, and the head
    vectors = sum(16 * (2 * it.shape[0] + 10 * it.shape[1]) for it in trellises)
    saved = 2 * weights - sum(it.nbytes for it in trellises) - vectors
    assert decoded["other_bytes"] - packed["other_bytes"] == saved
    assert packed["decoding_adds_bytes"] == 0 < decoded["decoding_adds_bytes"]
    assert packed["bfloat16"]["kv_tokens"] > decoded["bfloat16"]["kv_tokens"]


@pytest.mark.parametrize("shards", [True, False])
def test_a_source_is_counted_with_the_linears_that_convert_would_encode(tmp_path, shards):
    model = RandomLaguna(sparse_layers=1, heads=(4, 4))
    if shards:
        write_dequantized(model, tmp_path, torch.bfloat16)
    else:
        write_config(model, tmp_path, {})
    # Attention, the dense MLP and the shared expert, as (outputs, inputs).
    linears = 2 * [(256, 256), (128, 256), (128, 256), (256, 256)] + 3 * [(512, 256), (256, 256)]
    weights, head = sum(outputs * inputs for outputs, inputs in linears), 512 * 256

    def other_bytes(flags):
        return fit(tmp_path, f"--gpu-gib 24 {flags}")["other_bytes"]

    copied = other_bytes("--linear-bits 16")
    for flags, bits, head_bits in [("--linear-bits 4", 4, 6), ("", 8, 8)]:
        saved = (weights * (16 - bits) + head * (16 - head_bits)) / 8
        assert copied - other_bytes(flags) == pytest.approx(saved, rel=0.05)
    os.environ["LAGUNA_HYBRID_LINEARS"] = "decoded"
    assert other_bytes("--linear-bits 4") == copied
