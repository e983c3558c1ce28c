import json

import pytest

from benchmarks import encoder as encoder_benchmark
from benchmarks import encoder_layer
from benchmarks.quality import served as quality_served, whole as quality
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
    assert [row["linear_bits"] for row in results["rows"]] == [16, 6]
    expected = evaluate(str(tmp_path / "bpw"), source, text, 600).kl_divergence
    assert results["rows"][1]["kl"] == pytest.approx(expected)
    quality.plot(results, tmp_path / "plot.svg")
    assert "tr3" in (tmp_path / "plot.svg").read_text()


@pytest.mark.server
@pytest.mark.thorough
def test_a_served_conversion_is_held_against_controls(encoder, sources, text, tmp_path, out):
    convert(sources("qwen"), out, text, bpw=3.3)
    report = quality_served.measure(out, tmp_path / "server.log", 8)
    print(report)
    assert report["control_errors"].keys() == {"experts", "linears"}
    assert [fault for fault in quality_served.faults(report) if "answer" not in fault] == []


@pytest.mark.parametrize(
    "change",
    [
        {"median_errors": {"prefill": 0.01, "decode": 0.051}},
        {"median_errors": {"prefill": float("nan"), "decode": 0.01}},
        {"control_errors": {"linears": {"prefill": 2, "decode": 0.04}}},
        {"decode_graphs": False},
        {"answers": {"What is the capital of France?": "Lyon."}},
    ],
)
def test_a_served_model_passes_only_with_all_in_order(change):
    report = {
        "card": "NVIDIA H100",
        "median_errors": {"prefill": 0.01, "decode": 0.05},
        "control_errors": {"experts": {"prefill": 2, "decode": 1}},
        "decode_graphs": True,
        "answers": {"What is the capital of France?": "It is Paris."},
    }
    assert not quality_served.faults(report) and len(quality_served.faults(report | change)) == 1
