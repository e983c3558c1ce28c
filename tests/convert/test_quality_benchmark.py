import json

import pytest

from benchmarks import encoder as encoder_benchmark
from benchmarks import encoder_layer, quality
from sglang_laguna.convert.data.text import read_documents
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.reports.evaluate import evaluate
from tests.convert.cases import convert


def test_a_sampled_layer_is_measured(sources, text, tmp_path, out):
    convert(sources("qwen"), out, text, bpw=3.0, stage=Stage.CALIBRATE)
    encoder_layer.sample(str(sources("qwen")), Work(out / "work"), 1, 2, 500, tmp_path / "layer")
    errors = encoder_layer.output_errors(tmp_path / "layer", 4, {"ours": encoder_layer.ours})
    assert 2**-4 < errors["ours"] < 2**-4 * 2.5  # three matrices' errors add


def test_the_encoder_benchmarks_layer_is_encoded_for_both_layouts(tmp_path):
    work, sizes = Work(tmp_path), {"hidden_size": 128, "moe_intermediate_size": 128}
    encoder_benchmark.write_calibration(work, encoder_benchmark.LAGUNA_S | sizes, 4096)
    for as_bpw, pattern in ((True, "layer-01/encoded/*"), (False, "tail/custom/layer-01/*")):
        encoder_benchmark.seconds_an_expert(work, [0, 1], 3, as_bpw)
        assert len(list(tmp_path.glob(pattern))) == (4 if as_bpw else 2)


def test_rows_are_what_eval_gives_and_are_plotted(encoder, sources, text, tmp_path, monkeypatch):
    monkeypatch.setattr(quality, "default_documents", lambda held_out: read_documents(text))
    source, report = str(sources("qwen")), tmp_path / "report.json"
    for name, options in {"tr3": {}, "bpw": {"bpw": 3.0}}.items():
        convert(source, tmp_path / name, text, **options)
        quality.measure([tmp_path / name], source, 600, report, tmp_path / "cache")
    results = json.loads(report.read_text())
    assert [(row["name"], row["bits"]) for row in results["rows"]] == [("tr3", 3.375), ("bpw", 3)]
    expected = evaluate(str(tmp_path / "bpw"), source, text, 600).kl_divergence
    assert results["rows"][1]["kl"] == pytest.approx(expected)
    quality.plot(results, tmp_path / "plot.svg")
    assert "tr3" in (tmp_path / "plot.svg").read_text()
