"""N-gram tables, which packs leave out or keep in a file that their index omits."""

import pytest
import torch
from safetensors.torch import save_file

from sglang_laguna import load_layer
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.preview import Preview
from tests.checkpoint import packs

ENGRAM = {
    "layers.0.engram.embed.weight": torch.ones(8, 32).to(torch.float8_e4m3fn),
    "layers.0.engram.embed.scale": torch.ones(8, 1).to(torch.float8_e8m0fnu),
}
PLE = "model.language_model.layers.0.ple.ple_embedding.ngram_embedding"
SHARDS = {f"{PLE}.shard_{part}.weight": torch.ones(8, 32).bfloat16() for part in range(3)}


def write(folder, family, table):
    pack = packs.Pack(128, model_type=family, quantization_config=dict(packs.EXL3))
    if family == "deepseek_v41":
        pack.config["engram_layer_ids"] = [0, 14]  # as in a model that was cut short
        pack.experts, pack.projections = "layers.0.ffn.experts", ("w1", "w3", "w2")
    else:
        pack.config |= {"ple_layer_ids": [1], "split_ngram_parts": 3}
        pack.experts = "model.language_model.layers.0.mlp.experts"
    for expert in range(packs.EXPERTS):
        pack.add_tail(expert, "mul1/3")
    pack.write(folder)
    save_file(table, folder / "ngram_embedding.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "table"),
    [
        ("deepseek_v41", ENGRAM),
        ("qwen4_exp", SHARDS),
        ("qwen4_exp", {f"{PLE}.weight": torch.ones(24, 32).bfloat16()}),
    ],
)
def test_a_table_apart_reaches_sglang_with_no_description(tmp_path, family, table):
    layout = open_checkpoint(write(tmp_path, family, table)).layout
    assert table.keys() <= set(layout.other_names) and layout.other_quantization is None


@pytest.mark.parametrize(("family", "table"), [("deepseek_v41", ENGRAM), ("qwen4_exp", SHARDS)])
def test_a_missing_part_stops_all_but_load_layer(tmp_path, refused, family, table):
    *kept, last = table
    write(tmp_path, family, {name: table[name] for name in kept})
    for read in (lambda: open_checkpoint(tmp_path), Preview(tmp_path).checkpoint):
        with refused(tmp_path, f"{last} is missing", "source model's shards"):
            read()
    assert load_layer(tmp_path, 0, "cpu").num_experts == packs.EXPERTS


@pytest.mark.parametrize(
    ("suffix", "dtype", "wanted"),
    [("weight", torch.bfloat16, "float8_e4m3fn"), ("scale", torch.uint8, "float8_e8m0fnu")],
)
def test_a_table_that_sglang_would_cast_is_refused(tmp_path, refused, suffix, dtype, wanted):
    name = f"layers.0.engram.embed.{suffix}"
    table = ENGRAM | {name: torch.ones(ENGRAM[name].shape, dtype=dtype)}
    with refused(name, f"must be {wanted}"):
        open_checkpoint(write(tmp_path, "deepseek_v41", table))
