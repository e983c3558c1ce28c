from dataclasses import replace

import pytest

from benchmarks.encoder import __main__ as encoder_benchmark
from benchmarks.encoder import layer as encoder_layer
from benchmarks.quality import held_out
from benchmarks.quality import served as quality_served
from benchmarks.quality import whole as quality
from sglang_laguna.convert.data import defaults
from sglang_laguna.convert.data.text import read_documents
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.work.folder import Work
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


def test_no_held_out_question_is_in_the_calibration():
    def questions(path):
        return {it["content"] for chat in read_documents(path) for it in chat.messages[:2]}

    judged = questions(held_out.TEXT / "answers.jsonl")
    assert len(judged) == 128 and judged.isdisjoint(questions(defaults._CHATS_FILE))


def test_the_rows_share_their_work_and_resume(encoder, sources, corpus, tmp_path, monkeypatch):
    source = str(sources("qwen"))
    for name, options in quality.RECIPES.items():
        monkeypatch.setitem(quality.RECIPES, name, replace(options, min_routed_tokens=1))
    *_, results = quality.run(source, tmp_path, ["bpw", "nvfp4"], 600, 600)
    assert (results["tokens"], results["recall_tokens"]) == (600, 75)
    assert [(row["name"], row["bits"]) for row in results["rows"]] == [("bpw", 3), ("nvfp4", 4.5)]
    ours, theirs = results["rows"]
    thirds = [ours[f"kl_{kind}"] for kind in ("corpus", "other", "chat")]
    assert ours["kl"] == pytest.approx(sum(thirds) / 3) and ours["kl_recall"] > 0
    (bar,) = results["bars"]
    assert bar["ratio"] == pytest.approx(ours["kl_chat"] / theirs["kl_chat"])

    monkeypatch.setattr(quality, "convert", pytest.fail)
    monkeypatch.setattr(quality, "predict", pytest.fail)
    assert list(quality.run(source, tmp_path, ["nvfp4"], 600, 600)) == [results]
    quality.plot(results, tmp_path / "plot.svg")
    assert "nvfp4" in (tmp_path / "plot.svg").read_text()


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
