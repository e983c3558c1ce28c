import json

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

from benchmarks.real_weights import check, cut
from benchmarks.real_weights.encode import RATES, Coded
from sglang_laguna import hybrid_moe, load_layer
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.synthetic import random_exl3
from sglang_laguna.testing.check import Reference

WORDS = [f"w{number}" for number in range(600)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = GraniteMoeConfig(
        vocab_size=600, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    GraniteMoeForCausalLM(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def small(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cut")
    cut.cut_model(source, " ".join(["w7", "w7", *reversed(WORDS)]), folder)
    return folder


def random_trellis(weights, inputs, bits):
    rng, coded = torch.Generator().manual_seed(int(weights[0].abs().sum() * 100)), []
    for weight in weights:
        matrix = random_exl3((), *weight.mT.shape, Trellis(bits, MUL1), rng)
        marker = torch.tensor(0x83DCD12D, dtype=torch.uint32).view(torch.int32)
        stored = {"trellis": matrix.trellis, "suh": matrix.suh, "svh": matrix.svh, "mul1": marker}
        coded.append(Coded(stored, matrix.dequantize()))
    return coded


def test_the_cut_keeps_one_layer_and_the_texts_own_rows(source, small):
    whole, kept = (load_file(folder / cut.WEIGHTS) for folder in (source, small))
    tokens = json.loads((small / cut.TEXT).read_text())["tokens"]
    original = [7, 7, *range(599, 88, -1)]
    assert torch.equal(kept[cut.EMBEDDING][tokens], whole[cut.EMBEDDING][original])
    assert len(Reference(small).model.model.layers) == 1


def test_a_short_text_is_refused(source, tmp_path, capsys):
    (tmp_path / "text").write_text("w1 w2 w1")
    with pytest.raises(SystemExit):
        cut.main([str(source), str(tmp_path / "text"), str(tmp_path / "out")])
    assert "has 2 distinct tokens" in capsys.readouterr().err


@torch.no_grad()
def test_the_encoded_layer_equals_the_decoded_one_and_not_the_control(small, tmp_path):
    check.write_checkpoints(small, tmp_path, random_trellis, "cpu")
    stored = load_file(tmp_path / "encoded" / cut.WEIGHTS)
    for expert in range(8):
        names = (f"experts.{expert}.{each}_proj.trellis" for each in ("gate", "up", "down"))
        tiles = [stored[f"model.layers.0.block_sparse_moe.{name}"].shape[-1] for name in names]
        assert tiles == [16 * bits for bits in RATES[expert % 4]]

    x = torch.randn(20, 128).half()
    top = (x.float() @ stored["model.layers.0.block_sparse_moe.router.layer.weight"].T).topk(2)
    layer = load_layer(tmp_path / "encoded", 0, "cpu")
    ours = hybrid_moe(x, top.values.softmax(-1), top.indices, layer).float()
    errors = []
    for name in ("decoded", "control"):
        expected = (
            Reference(tmp_path / name).model.model.layers[0].block_sparse_moe(x.float()[None])
        )
        errors.append((ours - expected[0]).norm() / expected.norm())
    assert errors[0] < 1e-3 and errors[1] > 1


@pytest.mark.parametrize(
    ("error", "control", "graphs", "verdict"),
    [
        (0.08, 5, True, True),
        (0.081, 5, True, False),
        (float("nan"), 5, True, False),
        (0.01, 0.05, True, False),
        (0.01, 5, False, False),
    ],
)
def test_a_pass_needs_graphs_and_a_control_that_fails(error, control, graphs, verdict):
    figures = {
        "median_errors": {"prefill": 0.01, "decode": error},
        "control_errors": {"prefill": 5, "decode": control},
        "decode_graphs": graphs,
    }
    assert check.passed(figures) == verdict
