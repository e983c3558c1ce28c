"""`sglang-laguna fit`, and the launcher's check of the kernel cache."""

import json
import os
import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from sglang_laguna.cli.main import app
from sglang_laguna.demo.run import MODEL
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.testing.random_model import LAGUNA_S
from sglang_laguna.testing.writers import write_config, write_hybrid, write_stock
from tests.backend.in_process import resolve
from tests.models.published import PUBLISHED
from tests.models.writers import write_family

pytestmark = pytest.mark.in_sglang

PACKS = Path(__file__).parents[1] / "golden/packs"
GIB = 2**30


def run(model, flags):
    return CliRunner().invoke(app, ["fit", str(model), *flags.split()])


def fit(model, flags):
    result = run(model, f"--json {flags}")
    assert result.stdout, repr(result.exception)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["fits"] else 1)
    return report | {cache["kv_cache_dtype"]: cache for cache in report["caches"]}


def cards_here(cards):
    return mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: len(cards),
        get_device_properties=cards.__getitem__,
    )


def left(report, cache):
    weights = report[cache]["expert_bytes"] + report[cache]["other_bytes"]
    return report["usable_bytes"] - weights - report["workspace_bytes"] - report["overhead_bytes"]


def test_laguna_s_gets_the_tokens_that_real_servers_reported(tmp_path):
    write_hybrid(LAGUNA_S, tmp_path, weights=False)
    for gib, logged in [(79.65, 217_294), (140.4, 918_398)]:  # an H100 and an H200
        report = fit(tmp_path, f"--gpu-gib {gib} --mem-fraction-static 0.9")
        assert report["fp8_e4m3"]["kv_tokens"] == pytest.approx(logged, rel=0.01)
        assert report["bfloat16"]["kv_tokens"] == pytest.approx(logged / 2, rel=0.01)
    assert not fit(tmp_path, "--gpu-gib 32")["fits"]
    assert "less with --context" in str(run(tmp_path, "--gpu-gib 80 --context 1000000").exception)
    result = run(tmp_path, "--gpu-gib 32 --tp-size 2")
    assert "no room" in str(result.exception) and "the weights take 0.9" in str(result.exception)
    assert fit(tmp_path, "--gpu-gib 32 --tp-size 2 --mem-fraction-static 0.93")["fits"]


def test_the_largest_bpw_leaves_the_context_and_the_next_would_not(tmp_path):
    write_config(LAGUNA_S, tmp_path, {})
    report = fit(tmp_path, "--gpu-gib 32 --tp-size 2 --context 50000")
    assert not report["converted"] and report["bfloat16"]["bpw"] < report["fp8_e4m3"]["bpw"]
    cache, step = report["fp8_e4m3"], 0.05 / 8 * 47 * 256 * 3 * 3072 * 1024 / 2
    bytes_a_token = left(report, "fp8_e4m3") / cache["kv_tokens"]
    assert cache["kv_tokens"] - step / bytes_a_token < 50000 <= cache["kv_tokens"]
    assert cache["expert_bytes"] == pytest.approx(cache["bpw"] / 0.05 * step, rel=0.01)
    assert "Even --bpw 1.5" in str(run(tmp_path, "--gpu-gib 24").exception)


def test_a_source_is_sized_by_its_headers_and_never_grows(tmp_path):
    write_stock(MODEL, tmp_path)
    report = fit(tmp_path, "--gpu-gib 24 --linear-bits 16")
    assert report["bfloat16"]["bpw"] == 4.5 and not report["from_config"]
    tensors = [it for path in tmp_path.glob("*.safetensors") for it in load_file(path).items()]
    others = sum(it.nbytes for name, it in tensors if not (".experts." in name and "_proj" in name))
    rope = 4 * MODEL.max_positions * MODEL.head_dim * 1.5
    assert report["other_bytes"] == pytest.approx(others + rope, rel=0.001)


def test_mla_is_sized_by_its_latents_on_every_rank(tmp_path):
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_hidden_layers": 5,
        "first_k_dense_replace": 3,
        "hidden_size": 7168,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "dtype": "bfloat16",
    }
    write_json(tmp_path / "config.json", config)
    for tp_size in (1, 4):
        report = fit(tmp_path, f"--gpu-gib 80 --tp-size {tp_size}")
        tokens = left(report, "bfloat16") / (5 * (512 + 64) * 2)
        assert report["bfloat16"]["kv_tokens"] == pytest.approx(tokens, rel=0.001)


def test_the_ngram_table_that_sglang_keeps_on_the_host_counts_only_in_one_pool(tmp_path):
    pack, _, _ = write_family("qwen4_exp", "experts-only", tmp_path)
    before = fit(pack, "--gpu-gib 24")
    name = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding.shard_0.weight"
    save_tensors(pack / "table.safetensors", {name: torch.zeros(512, 512, dtype=torch.bfloat16)})
    assert before["host_bytes"] == 0 and before["uncounted_flags"] == ["--speculative-algorithm"]
    assert fit(pack, "--gpu-gib 24") == before | {"host_bytes": 2 * 512 * 512}

    # On a DGX Spark the host's memory is the card's, unless the table lies in a file.
    spark = fit(pack, "--gpu-gib 121.7 --unified-memory")
    assert spark["other_bytes"] == before["other_bytes"] + 2 * 512 * 512
    assert 112 <= spark["usable_bytes"] / spark["mem_fraction_static"] / GIB <= 116
    in_file = fit(pack, "--gpu-gib 121.7 --unified-memory -- --ple-offload-backend file")
    assert (in_file["other_bytes"], in_file["host_bytes"]) == (before["other_bytes"], 0)
    card = SimpleNamespace(total_memory=int(121.7 * GIB), major=12, minor=1, is_integrated=1)
    with cards_here([card]):
        assert fit(pack, "") == spark


def test_it_names_the_flags_that_would_take_more_than_it_counts():
    glm, laguna = PACKS / "glm4-mcg", PACKS / "laguna-mul1"
    assert "--moe-a2a-backend takes more than" in run(glm, "--gpu-gib 24 --tp-size 2").stdout
    assert fit(glm, "--gpu-gib 24")["uncounted_flags"] == []
    assert fit(laguna, "--gpu-gib 24 --tp-size 2")["uncounted_flags"] == []


@pytest.mark.parametrize("converted", [True, False])
def test_a_cache_that_sglang_cannot_size_gives_no_rate_and_no_verdict(tmp_path, converted):
    (write_hybrid if converted else write_stock)(MODEL, tmp_path)
    write_json(tmp_path / "config.json", read_json(tmp_path / "config.json") | {"dtype": "other"})
    for flags in ("--gpu-gib 24", "--gpu-gib 24 --context 100"):
        report = fit(tmp_path, flags)
        assert report["unknown_cache"] and report["fits"] is None
        assert [report["any"][key] for key in ("kv_tokens", "bpw", "fits")] == [None] * 3
    result = run(tmp_path, "--gpu-gib 24")
    assert "not known" in result.stdout and "could not size" in str(result.exception)
    assert fit(tmp_path, "--gpu-gib 1.2")["fits"] is False  # the weights alone are too large


def test_a_config_with_code_of_its_own_is_sized_without_running_it(tmp_path):
    pack, _, _ = write_family("mimo_v2", "experts-only", tmp_path)
    (pack / "configuration_own.py").write_text("raise SystemExit('it was run')")
    config = read_json(pack / "config.json") | {"hybrid_layer_pattern": [0, 1]}
    write_json(pack / "config.json", config)
    report = fit(pack, "--gpu-gib 24 -- --trust-remote-code --swa-full-tokens-ratio 1")
    bytes_a_token = (2 + 4) * (128 + 64) * 2  # the heads of both layers
    tokens = left(report, "bfloat16") / bytes_a_token
    assert report["bfloat16"]["kv_tokens"] == pytest.approx(tokens, rel=0.001)


@pytest.mark.parametrize("family", ["deepseek_v41", "mimo_v2"])
def test_a_config_that_transformers_cannot_build_names_the_remedy(tmp_path, family):
    write_json(tmp_path / "config.json", PUBLISHED[family][0] | {"model_type": family})
    error = run(tmp_path, "--gpu-gib 96").exception
    assert isinstance(error, LagunaError)
    assert re.search(r"transformers has .*(V4.1|MiMo-V2)\. Give its hub id", str(error)), error


def test_a_launch_line_is_sized_as_it_stands(tmp_path):
    write_hybrid(LAGUNA_S, tmp_path, weights=False)
    expected = fit(tmp_path, "--gpu-gib 48 --tp-size 2 --mem-fraction-static 0.9")["fp8_e4m3"]
    line = (
        "--gpu-gib 48 -- python3 -m sglang.launch_server --model-path /other --port 8000 --tp 2 "
        "--moe-runner-backend laguna_hybrid --quantization=exl3 --mem-fraction-static 0.9"
    )
    assert fit(tmp_path, f"{line} --kv-cache-dtype fp8_e4m3")["caches"] == [expected]
    assert [cache["kv_cache_dtype"] for cache in fit(tmp_path, line)["caches"]] == ["bfloat16"]
    assert fit(tmp_path, f"{line} --max-total-tokens 5000")["bfloat16"]["kv_tokens"] == 5000
    assert fit(tmp_path, f"{line} --context-length 131072")["context"] == 131072
    small_chunks = fit(tmp_path, f"{line} --chunked-prefill-size 512")
    assert small_chunks["workspace_bytes"] < fit(tmp_path, line)["workspace_bytes"] / 2
    with_draft = f"{line} --speculative-algorithm EAGLE --speculative-draft-model-path a/b"
    assert fit(tmp_path, with_draft)["fits"] is None
    assert "--speculative-algorithm takes is not counted" in str(
        run(tmp_path, with_draft).exception
    )
    assert fit(tmp_path, with_draft.replace("48", "24"))["fits"] is False


def test_it_takes_as_many_of_the_cards_here_as_the_model_can_use(tmp_path):
    write_hybrid(replace(LAGUNA_S, sparse_layers=2), tmp_path, weights=False)
    cards = [
        SimpleNamespace(total_memory=gib * GIB, major=12, minor=0, is_integrated=0)
        for gib in (31, 23, 11)
    ]
    fit(tmp_path, "--gpu-gib 24")  # SGLang's imports must see the real machine
    with cards_here(cards):
        report = fit(tmp_path, "")
        assert "there are 3 here" in str(run(tmp_path, "--tp-size 4").exception)
    assert report["tp_size"] == 2 and 23 * GIB < report["gpu_bytes"] < 24 * GIB


def test_bad_input_is_refused_and_a_tiny_card_fits_nothing():
    pack = PACKS / "qwen3-mixed"
    for flags, cause in {
        "": "--gpu-gib",
        "--gpu-gib 0": "one card's GiB",
        "--gpu-gib nan": "one card's GiB",
        "--gpu-gib 24 --mem-fraction-static 90": "0 to 1",
        "--gpu-gib 24 --tp-size 3": "attention heads",
        "--gpu-gib 24 --tp-size 2 --ep-size 4": "does not divide",
        "--gpu-gib 1": "no room",
        "--gpu-gib 24 --linear-bits 9": "1 to 8",
        "--gpu-gib 24 --linear-bits 4": "is converted",
        "--unified-memory": "give that too",
        "--gpu-gib 24 --arch 12": "compute capability",
        "--gpu-gib 24 -- --tp-size 0": "at least 1",
        "--gpu-gib 24 -- --no-such-flag": "does not take these flags: .* --no-such-flag",
        "--gpu-gib 24 -- --trust-remote-code=true": "does not take these flags: .*--trust-remote",
        "--gpu-gib 24 -- --pp-size 2": "cannot size a server that is given --pp-size",
        "--gpu-gib 24 -- --lm-head-vp-size 2": (
            "does not take" if version("sglang").startswith("0.") else "cannot size .* --lm-head-vp"
        ),
        "--gpu-gib 24 -- --cpu-offload-gb 8": "too small a cache .* The most is 0",
        "--gpu-gib 24 --tp-size 2 -- --tp-size 4": "given as 2 and as 4",
    }.items():
        error = run(pack, flags).exception
        assert isinstance(error, LagunaError) and re.search(cause, str(error)), flags


def test_a_missing_library_stops_the_launcher(tmp_path):
    os.environ["LAGUNA_HYBRID_CACHE_DIR"] = str(tmp_path)
    (tmp_path / "sm90-0123-nvcc13.0.1.so").touch()
    with (
        mock.patch("sglang_laguna.ops.toolkit._candidates", list),
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("sglang_laguna.ops.cuda.card_arch", return_value=90),
        pytest.raises(LagunaError, match=r"(?s)sm_90 \(K3-mul1\) are not built.*sm90-0123"),
    ):
        resolve(PACKS / "laguna-mul1", device="cuda")
