"""`--codebook pair` from end to end, with the real encoder."""

import pytest
import torch
from typer.testing import CliRunner

import sglang_laguna
from sglang_laguna.checkpoint import markers
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.cli.main import app
from sglang_laguna.convert.options import Stage
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import PAIR
from sglang_laguna.reports.evaluate import evaluate
from sglang_laguna.storage.files import read_json
from sglang_laguna.testing.tolerance import LOGPROB_LIMIT
from tests.convert.cases import contents, convert, edited_copy, later, write_text
from tests.convert.test_bpw import expert_errors, stored_bits
from tests.convert.test_linears import assert_close_to
from tests.convert.test_served import served_error

# Unhedged, the plan reaches 5 bits, so a layer mixes both codebooks.
PLAN = {"bpw": 3.5, "rates": "2.5,4,5", "linear_bits": 4, "codebook": "pair", "hedge": False}


@pytest.fixture(scope="module")
def paired(sources, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("paired") / "model"
    assert convert(sources("uneven"), out, text, **PLAN)
    return out


def expert_encodings(out):
    pack = open_checkpoint(out)
    parts = (part for layer in pack.layers for form in pack.forms(layer) for part in form)
    return {str(encoding) for part in parts for encoding in part.encodings}


def test_experts_and_linears_are_pairs_up_to_four_bits(paired, sources):
    assert expert_encodings(paired) == {"K2.5-pair", "K4-pair", "K5-mul1"}
    dense = open_checkpoint(paired).layout.dense
    assert str(dense["lm_head"].parts[0].encoding) == "K6-mul1"
    assert str(dense["model.layers.0.self_attn.o_proj"].parts[0].encoding) == "K4-pair"
    assert 3.4 < stored_bits(paired) <= 3.5
    assert all(error < 1.8 * 2**-bits for error, bits in expert_errors(paired, sources("uneven")))
    assert_close_to(sources("uneven"), paired)


def test_no_other_reader_can_take_a_pair_matrix_for_its_own(paired, monkeypatch):
    tensors = open_checkpoint(paired).tensors
    modules = [name.removesuffix(".pair") for name in tensors.names if name.endswith(".pair")]
    assert len(modules) > 8
    for module in modules:
        assert f"{module}.pair_trellis" in tensors and f"{module}.trellis" not in tensors
        assert tensors.read(f"{module}.pair").item() == PAIR.multiplier
    monkeypatch.setattr(markers, "NEWEST_VERSION", markers.PACKED_LINEARS_VERSION)
    with pytest.raises(LagunaError, match="format_version is 4"):
        open_checkpoint(paired)


def renamed(old, new):
    def edit(tensors):
        name = min(name for name in tensors if name.endswith(old) and "experts" in name)
        tensor = tensors.pop(name)
        tensors |= {name.removesuffix(old) + ending: tensor.clone() for ending in new}

    return edit


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".pair", [], "contradicts its matrix's marker"),
        (".pair", [".mul1"], "contradicts its matrix's marker"),
        (".pair_trellis", [".trellis"], "contradicts its matrix's marker"),
        (".pair_trellis", [".trellis", ".pair_trellis"], "contradicts its matrix's marker"),
        (".pair_trellis", [], "pair_trellis"),
        (".mul1", [], "has no marker"),
    ],
)
def test_codes_and_markers_that_disagree_are_refused(paired, tmp_path, old, new, message):
    with pytest.raises(LagunaError, match=message):
        open_checkpoint(edited_copy(paired, tmp_path / "edited", renamed(old, new)))


def test_the_other_commands_read_it(paired, sources, tmp_path):
    def run(*words):
        result = CliRunner().invoke(app, [words[0], str(paired), *words[1:]])
        assert result.exit_code == 0, result.output
        return result.output

    assert "K2.5-pair" in run("inspect")
    run("verify", "--device", "cpu")
    run("fit", "--gpu-gib", "24")
    assert "--rates 2.5,4,5 --linear-bits 4 --codebook pair" in (paired / "README.md").read_text()
    other = write_text(tmp_path / "other.txt", seed=1)
    assert 0 < evaluate(str(paired), str(sources("uneven")), other, 300).kl_divergence < 0.01


@pytest.mark.server
def test_a_cpu_server_answers_as_transformers_does(paired, serve, tmp_path):
    assert served_error(serve, paired, "cpu", tmp_path) < LOGPROB_LIMIT


def test_a_layer_may_mix_both_codebooks_with_4_bit_floats(encoder, sources, text, out):
    assert convert(sources(), out, text, **PLAN | {"bpw": 4.2, "linear_bits": 16})
    assert {"nvfp4", "K4-pair"} <= expert_encodings(out)
    assert all(error < 1.8 * 2**-bits for error, bits in expert_errors(out, sources()))
    layer = sglang_laguna.load_layer(out, 1, "cpu")
    x, ids = torch.randn(3, 128).bfloat16(), torch.arange(4, dtype=torch.int32).repeat(3, 1)
    assert sglang_laguna.hybrid_moe(x, torch.ones(3, 4), ids, layer).isfinite().all()


@pytest.mark.thorough
def test_later_stages_follow_the_plans_codebook(paired, sources, text, out):
    for stage in (Stage.CALIBRATE, Stage.PLAN):
        convert(sources("uneven"), out, text, stage=stage, **PLAN)
    with pytest.raises(LagunaError, match="--codebook was pair, is now mul1"):
        later(Stage.ENCODE, sources("uneven"), out, codebook="mul1", rates="3")
    for stage in (Stage.ENCODE, Stage.PACK):
        later(stage, sources("uneven"), out)
    assert contents(out) == contents(paired)


def test_without_a_pair_matrix_the_format_stays_as_it_was(encoder, sources, text, out):
    assert convert(sources("qwen"), out, text, bpw=8.0, linear_bits=16, codebook="pair")
    config = read_json(out / "config.json")
    assert config["laguna_hybrid"]["format_version"] == 2
    assert config["quantization_config"]["codebook"] == "mul1"
