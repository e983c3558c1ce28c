import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

from sglang_laguna.cli.main import app
from sglang_laguna.convert.data.text import read_documents
from sglang_laguna.convert.data.tokens import token_rows
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.evaluate import evaluate
from sglang_laguna.storage.files import read_json, write_json
from tests.convert.cases import convert, edited_copy, whole_model, write_dequantized_copy


def test_a_model_agrees_with_itself(sources, text):
    result = evaluate(str(sources()), str(sources()), text, 100)
    assert (result.tokens, result.top1_agreement) == (99, 1)
    assert result.kl_divergence == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("factor", [torch.nan, 1e6])
def test_a_broken_head_gives_no_figures(sources, text, tmp_path, factor):
    copy = edited_copy(
        sources("qwen"), tmp_path / "copy", lambda t: t["lm_head.weight"].mul_(factor)
    )
    with pytest.raises(LagunaError, match="head gives NaN or infinity"):
        evaluate(str(copy), str(sources("qwen")), text, 100)


def test_a_config_that_asks_for_router_logits_is_no_obstacle(sources, text, tmp_path):
    copy = shutil.copytree(sources("qwen"), tmp_path / "copy")
    write_json(
        copy / "config.json", read_json(copy / "config.json") | {"output_router_logits": True}
    )
    assert evaluate(str(copy), str(sources("qwen")), text, 100).top1_agreement == 1


def test_the_commands_report_what_whole_models_give(encoder, sources, text, tmp_path, out):
    source, runner = sources("bf16"), CliRunner()
    options = ["--calibration", text, "--tokens", 600, "--min-routed-tokens", 8, "--keep-layers", 1]
    converted = runner.invoke(
        app, list(map(str, ["convert", source, out, "--tier", "TR3", *options]))
    )
    assert f"--model-path '{out}' --moe-runner-backend laguna_hybrid" in converted.stdout
    options = ["--reference", source, "--text", text, "--tokens", 300, "--json"]
    result = json.loads(runner.invoke(app, list(map(str, ["eval", out, *options]))).stdout)

    rows = token_rows(Source(source), read_documents(text), 300)
    targets = torch.cat([row[1:] for row in rows])
    with torch.no_grad():
        ours, theirs = (
            torch.cat([model(row[None]).logits[0, :-1] for row in rows]).log_softmax(-1)
            for model in map(whole_model, (write_dequantized_copy(out, tmp_path / "plain"), source))
        )
    functions = torch.nn.functional
    expected = {
        "tokens": 298,
        "kl_divergence": functions.kl_div(ours, theirs, reduction="batchmean", log_target=True),
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).float().mean(),
        "perplexity": functions.nll_loss(ours, targets).exp(),
        "reference_perplexity": functions.nll_loss(theirs, targets).exp(),
    }
    assert result["kl_standard_error"] > 0
    result = {key: result[key] for key in expected}
    assert result == pytest.approx({key: float(value) for key, value in expected.items()}, rel=1e-4)
    assert result["kl_divergence"] > 1e-3


def test_a_hybrid_that_lost_its_tail_is_refused(encoder, sources, text, out):
    convert(sources(), out, text)
    shutil.rmtree(out / "tail")
    with pytest.raises(LagunaError, match="lacks"):
        evaluate(str(out), str(sources()), text, 100)
