"""`--for exllamav3`."""

import subprocess
import sys
from copy import deepcopy
from importlib.util import find_spec

import pytest
import torch

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert.outputs.stock import StockOutput
from sglang_laguna.convert.preflight import check_weights
from sglang_laguna.convert.recipes.exllamav3 import MODELS
from sglang_laguna.convert.request import Conversion
from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.predictions import open_source, predict
from sglang_laguna.storage.files import read_json, write_json
from sglang_laguna.testing.check import score
from sglang_laguna.testing.writers import write_dequantized
from tests.backend.conftest import cleanup, serve
from tests.convert.cases import convert, edit_weights, edited_copy, later, relative, request
from tests.models.test_tools import publish

__all__ = ["cleanup", "serve"]
FOR = {"engine": "exllamav3"}
ROWS = torch.randint(3, 490, (4, 96), generator=torch.Generator().manual_seed(0))
LIMIT = 0.08
YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 64}


def test_a_layer_has_one_rate_for_each_projection(encoder, sources, text, tmp_path, out):
    source = edited_copy(sources("uneven"), tmp_path / "source", norm_topk_prob=True)
    assert convert(source, out, text, bpw=3.2, linear_bits=16, **FOR)
    checkpoint, config = open_checkpoint(out), read_json(out / "config.json")
    assert [len(set(checkpoint.forms(layer))) for layer in (0, 1)] == [1, 1]
    assert 3 < config["quantization_config"]["bits"] <= 3.2 and config["num_experts"] == 4
    card = (out / "README.md").read_text()
    assert "sglang-laguna; exllamav3 |" in card and "--for exllamav3" in card
    assert later(None, source, out)


def test_lagunas_fold_and_names_are_exllamav3s_and_we_undo_them(encoder, sources, text, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "e_score" in name]:
            tensors[name.replace("experts.e_", "gate.e_")] = tensors.pop(name)

    source = edited_copy(sources("nvfp4"), tmp_path / "source", rename)
    options = {"bpw": 3.0, "rates": "3", "linear_bits": 16, "work": tmp_path / "work"}
    convert(source, tmp_path / "ours", text, keep_work=True, **options)
    convert(source, tmp_path / "theirs", text, **options, **FOR)
    ours, theirs = (open_checkpoint(tmp_path / it) for it in ("ours", "theirs"))
    up = "model.layers.1.mlp.experts.0.up_proj.svh"
    assert relative(theirs.tensors.read(up).float() * 128, ours.tensors.read(up).float()) < 1e-3
    assert "model.layers.1.mlp.experts.e_score_correction_bias" in theirs.tensors
    assert theirs.config["gating"] == "per-head" and theirs.config["mlp_only_layers"] == [0]
    assert (logprobs(tmp_path / "ours") - logprobs(tmp_path / "theirs")).abs().median() < 1e-3


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bf16", {"tier": "TR3"}, "--tier contradicts"),
        ("bf16", {"expert_gib": 1.0}, "--expert-gib contradicts"),
        ("bf16", {"hot_layers": "all"}, "--hot-layers contradicts"),
        ("bf16", {"keep_layers": "1"}, "--keep-layers contradicts"),
        ("bf16", {"codebook": "pair"}, "--codebook pair contradicts"),
        ("granite", {}, "cannot write granitemoe"),
        ("qwen", {}, "whose norm_topk_prob is False"),
    ],
)
def test_what_it_cannot_load_is_refused_before_any_work(sources, text, out, kind, options, message):
    with pytest.raises(LagunaError, match=message):
        convert(sources(kind), out, text, **options, **FOR)
    assert not out.exists()


def check(source, out, text, **options):
    check_weights(Conversion(request(source, out, text, **options, **FOR), print))


def with_wrapper(tensors):
    for name in [name for name in tensors if name.startswith("model.")]:
        tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)


def test_a_config_is_judged_with_transformers_defaults(sources, text, tmp_path, out):
    source = edited_copy(sources("qwen"), tmp_path / "source", norm_topk_prob=...)
    with pytest.raises(LagunaError, match="whose norm_topk_prob is False"):
        convert(source, out, text, **FOR)


def test_latent_attention_is_refused_where_it_would_be_misread(text, tmp_path, out):
    source = publish("deepseek_v3", tmp_path, num_attention_heads=2, num_key_value_heads=2)
    for number, (changes, message) in enumerate(
        [
            ({"n_group": 4, "topk_group": 2}, "n_group is 4"),
            ({"n_group": ..., "topk_group": ...}, "n_group is 8"),
            ({"rope_interleave": False}, "rope_interleave is False"),
        ]
    ):
        with pytest.raises(LagunaError, match=message):
            convert(edited_copy(source, tmp_path / str(number), **changes), out, text, **FOR)

    def in_fp8(module, suffix, blocks=None):
        def edit(tensors):
            name = f"model.layers.0.self_attn.{module}.weight"
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[name + suffix] = torch.ones(blocks or (len(tensors[name]), 1))

        return edited_copy(source, tmp_path / f"{module}{suffix}{blocks}", edit)

    check(in_fp8("kv_b_proj", "_scale_inv", (4, 4)), out, text)
    check(in_fp8("o_proj", "_scale"), out, text, linear_bits=16)
    check(in_blocks := in_fp8("o_proj", "_scale", (2, 2)), out, text)
    with pytest.raises(LagunaError, match="o_proj in FP8"):
        check(in_blocks, out, text, linear_bits=16)
    with pytest.raises(LagunaError, match="kv_b_proj in FP8"):
        check(in_fp8("kv_b_proj", "_scale"), out, text)


def test_a_qwen_without_its_tower_needs_the_names_that_it_had_beside_it(text, tmp_path, out):
    source = publish("qwen3_5_moe_text", tmp_path)
    with pytest.raises(LagunaError, match=r"named model\.layers\.N"):
        check(source, out, text)
    wrapped = edited_copy(source, tmp_path / "wrapped", with_wrapper)
    check(wrapped, out, text)
    first, second = (predict(open_source(str(it)), [ROWS[0, :8]], "") for it in (source, wrapped))
    assert torch.equal(first.hidden[0], second.hidden[0])


@pytest.fixture
def described(text, out, monkeypatch):
    """The config that a source would get, without converting it."""

    def unconverted(_, source):
        return {"config.json": deepcopy(source.config) | {"laguna_hybrid": {"format_version": 3}}}

    def describe(source):
        run = Conversion(request(source, out, text, **FOR), print)
        run.recipe.check_model(run.description)
        return run.recipe.output.describe(run.source)["config.json"]

    monkeypatch.setattr(StockOutput, "describe", unconverted)
    return describe


def test_keys_that_transformers_works_out_are_written_down(described, tmp_path):
    source = publish("glm_moe_dsa", tmp_path, num_attention_heads=2, num_key_value_heads=2)
    source = edited_copy(source, tmp_path / "bare", indexer_types=..., routed_scaling_factor=...)
    config = described(source)
    assert (config["indexer_types"], config["routed_scaling_factor"]) == (["full", "full"], 2.5)


def test_yarn_gets_the_length_from_which_its_factor_follows(described, sources, tmp_path):
    changes = {"norm_topk_prob": True, "max_position_embeddings": 96, "rope_parameters": YARN}
    config = described(edited_copy(sources("qwen"), tmp_path / "source", **changes))
    assert config["max_position_embeddings"] == 256
    assert config["rope_scaling"] == YARN and "rope_parameters" not in config


def test_nothing_shadows_lagunas_rope_for_each_kind_of_layer(described, sources, tmp_path):
    rope = {"full_attention": YARN | {"partial_rotary_factor": 0.5}}
    rope["sliding_attention"] = {"rope_type": "default", "rope_theta": 1e4}
    rope["sliding_attention"]["partial_rotary_factor"] = 1.0
    beside = {"partial_rotary_factor": 0.5, "rope_theta": 5e5}
    source = edited_copy(sources("bf16"), tmp_path / "source", rope_parameters=rope, **beside)
    config = described(source)
    assert config["rope_parameters"] == rope and not beside.keys() & config.keys()
    assert config["max_position_embeddings"] == 256
    rope["sliding_attention"] |= YARN
    with pytest.raises(LagunaError, match="rope_type is yarn in sliding_attention"):
        described(edited_copy(source, tmp_path / "scaled", rope_parameters=rope))


@pytest.mark.parametrize(
    ("family", "share", "interval"),
    [("glm4_moe", 0.5, None), ("qwen3_next", 0.25, 2), ("qwen3_5_moe", 0.25, 2)],
)
def test_rotated_channels_and_full_layers_are_written_down(
    described, tmp_path, family, share, interval
):
    source = publish(family, tmp_path)
    config = read_json(source / "config.json")
    own = config.get("text_config", config)
    for key in ("partial_rotary_factor", "full_attention_interval"):
        own.pop(key, None)
    own["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6}
    write_json(source / "config.json", config)
    config = described(source)
    own = config.get("text_config", config)
    assert (own["partial_rotary_factor"], own["rope_theta"]) == (share, 5e6)
    assert own.get("full_attention_interval") == interval
    if family == "qwen3_next":
        kinds = ["full_attention", "linear_attention"]
        with pytest.raises(LagunaError, match="layer_types follow no full_attention_interval"):
            described(edited_copy(source, tmp_path / "uneven", layer_types=kinds))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"factor": 1.1}, "stretches the context to 70.4 tokens"),
        ({"rope_type": "dynamic"}, "rope_type is dynamic"),
        ({"mscale": 1.0, "mscale_all_dim": 1.0}, "mscale_all_dim is 1.0"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ],
)
def test_rope_that_would_be_misread_is_refused(sources, text, tmp_path, out, changes, message):
    changes = {"norm_topk_prob": True, "rope_parameters": YARN | changes}
    with pytest.raises(LagunaError, match=message):
        convert(edited_copy(sources("qwen"), tmp_path / "source", **changes), out, text, **FOR)
    assert not out.exists()


def logprobs(folder):
    found = predict(open_source(str(folder)), list(ROWS), "decoded")
    logits = torch.stack([found.model.logits(row[:-1]).cpu() for row in found.hidden])
    return logits.log_softmax(-1).gather(2, ROWS[:, 1:, None])[..., 0]


@pytest.fixture
def scored(request, sources, text, tmp_path, out):
    """exllamav3's log-probabilities for a conversion in `out`."""
    if not find_spec("exllamav3"):
        pytest.skip("needs exllamav3")
    family, source = request.param, tmp_path / "source"
    if family == "laguna":
        write_dequantized(MODEL, source, torch.bfloat16)
    elif family == "qwen3_moe":
        edited_copy(sources("padded"), source, norm_topk_prob=True)
    else:
        source = publish(family, tmp_path)
    if family == "qwen3_5_moe_text":
        edit_weights(source, with_wrapper)
    bpw = 4.5 if family == "qwen3_moe" else 3.4  # its padding counts
    assert convert(source, out, text, bpw=bpw, rates="3,4", accept_uncalibrated=True, **FOR)
    torch.save(ROWS, rows := tmp_path / "rows.pt")
    command = [sys.executable, "-m", "tests.convert.exllama_scores", out, rows, tmp_path / "out.pt"]
    subprocess.run(command, check=True)
    return torch.load(tmp_path / "out.pt")


def error_of(scored, expected, label):
    error, control = ((scored - it).abs().median() for it in (expected, expected.roll(1, 0)))
    print(f"EXLLAMAV3 against {label}: {error:.4f}; on other rows {control:.4f}")
    assert control > 2 * LIMIT
    return error


@pytest.mark.gpu
@pytest.mark.server
@pytest.mark.parametrize("scored", ["qwen3_moe", "laguna"], indirect=True)
def test_exllamav3_agrees_with_our_server(scored, serve, out):
    server = serve(out, "cuda")
    assert error_of(scored, logprobs(out), "transformers") < LIMIT
    server.wait_for()
    assert error_of(scored, score(server, ROWS), "our server") < LIMIT


@pytest.mark.gpu
@pytest.mark.thorough
@pytest.mark.parametrize("scored", sorted(MODELS.keys() - {"qwen3_moe", "laguna"}), indirect=True)
def test_exllamav3_agrees_with_transformers_on_the_decoded_weights(scored, out):
    assert error_of(scored, logprobs(out), "transformers") < LIMIT
