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
FP8_SHARDS = {name: part.to(torch.float8_e4m3fn) for name, part in SHARDS.items()}
SCALE = {f"{PLE}.weight_scale": torch.tensor([0.01]).bfloat16()}


def write(folder, family, table, **config):
    pack = packs.Pack(128, model_type=family, quantization_config=dict(packs.EXL3), **config)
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
        ("qwen4_exp", FP8_SHARDS | SCALE),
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


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_table_in_one_piece_is_cut_as_sglang_places_its_parts(tmp_path, dtype, mapped):
    whole = torch.arange(23.0 * 4).view(23, 4).to(dtype)
    table = {f"{PLE}.weight": whole, f"{PLE}.weight_scale": torch.tensor(0.5)}
    checkpoint = open_checkpoint(write(tmp_path, "qwen4_exp", table))
    given = dict(checkpoint.tensors.stream(checkpoint.layout.other_names, mapped))
    assert given.keys() == {"model.norm.weight", *SHARDS, *SCALE}
    parts = [given[name].float() for name in SHARDS]
    assert list(map(len, parts)) == [8, 8, 7] and torch.equal(torch.cat(parts), whole.float())
    assert given[f"{PLE}.weight_scale"].tolist() == [0.5]


SIZES = f"{PLE.rpartition('.')[0]}.ngram_heads_vocab_sizes"
MIDDLE = f"{PLE}.shard_1.weight"


@pytest.mark.parametrize(
    ("table", "config", "cause"),
    [
        (FP8_SHARDS, {}, "weight_scale is missing"),
        (FP8_SHARDS | {f"{PLE}.weight_scale": torch.ones(24)}, {}, "one number for the whole"),
        (FP8_SHARDS | SCALE | {MIDDLE: SHARDS[MIDDLE]}, {}, "must be float8_e4m3fn [8, 32]"),
        (SHARDS, {"ple_embedding_dtype": "float8_e4m3fn"}, "SGLang would round it"),
        (SHARDS | {MIDDLE: SHARDS[MIDDLE][:7]}, {}, "must be bfloat16 [8, 32]"),
        (SHARDS | {SIZES: torch.tensor([11, 13])}, {}, "must be bfloat16 [43, 32]"),
    ],
)
def test_a_table_that_sglang_would_misread_is_refused(tmp_path, refused, table, config, cause):
    with refused(PLE, cause):
        open_checkpoint(write(tmp_path, "qwen4_exp", table, **config))
