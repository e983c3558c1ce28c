import json

import numpy as np
import pytest

from benchmarks import cases, chart, report
from benchmarks.bars import layer_verdicts, serve_verdicts
from benchmarks.client import mean_distinct
from benchmarks.events import Failed, Floors, Machine, Step, Timed
from benchmarks.results import Results

# Invented times, relative to ours, that meet every target.
RELATIVE = {"ours": 1, "portable": 1.2, "best_hybrid_parts": 2.5, "marlin": 0.9, "humming": 1.0}


def invent(folder, changes=None, card="NVIDIA H100"):
    """`changes` maps (runner, tokens) to a factor on TR2's uniform time, or to an excuse."""
    results = Results(folder, "abc")
    results.add(Machine(card, {"torch": "2"}, 3e12, 7e14))
    axes = (cases.MODELS, cases.TIERS, cases.TP_SIZES, cases.ROUTINGS)
    for case in cases.select_cases(*map(list, axes), None):
        results.add(Floors(case, 10, case.tokens / 4))
        chosen = case.is_headline and (case.tier, case.routing) == ("TR2", "uniform")
        for runner, relative in RELATIVE.items():
            change = (changes or {}).get((runner, case.tokens), 1) if chosen else 1
            if isinstance(change, str):
                results.add(Failed(Step(runner, (case,), "other"), change))
                change = 1
            us = (40 + case.tokens) * relative * change
            results.add(Timed(Step(runner, (case,), "only"), us, 0.001, 2**26))
    results.save()
    return results


def unmet(results):
    return {v.title: v.status for v in layer_verdicts(results.data) if v.status != "met"}


def test_the_report_passes_only_when_every_target_is_met(tmp_path, capsys):
    assert report.main([str(invent(tmp_path).path)]) == 0
    assert "| Ours | 41 | 42 | 44 |" in capsys.readouterr().out
    assert report.main([str(invent(tmp_path, {("best_hybrid_parts", 4): 0.79}).path)]) == 1
    assert "missed at: laguna-s tp1 TR2 uniform 4 (1.9" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("runner", "tokens", "factor", "title"),
    [
        ("portable", 256, 1.05, "Decode, portable: speed over best hybrid parts"),
        ("humming", 1, 0.79, "Decode: time over best NVFP4"),
        ("humming", 2048, 0.66, "Prefill, 512 to 2048 rows: time over best NVFP4"),
        ("humming", 4096, 0.76, "Prefill, 4096 and 8192 rows: time over best NVFP4"),
        ("portable", 512, 1.13, "Prefill, portable: time over Marlin"),
        ("ours", 1024, 0.8, "No cliff between neighbouring counts"),
        ("ours", 4, 0.8, "No cliff between neighbouring counts"),
        ("ours", 81920, 1.11, "Time at 81920 rows over that at 8192"),
    ],
)
def test_each_target_is_missed_just_past_its_limit(tmp_path, runner, tokens, factor, title):
    assert unmet(invent(tmp_path, {(runner, tokens): factor})) == {title: "missed"}


def test_a_peer_that_was_not_seen_at_its_best_proves_nothing(tmp_path):
    results = invent(tmp_path, {("humming", 16): "it crashed"})
    assert unmet(results) == {"Decode: time over best NVFP4": "incomplete"}


def test_an_h200_is_held_to_the_h100s_times(tmp_path):
    assert unmet(invent(tmp_path, {("marlin", 1): 0.5}, "NVIDIA H200")) == {}
    slow = {(runner, tokens): 1.2 for runner in RELATIVE for tokens in (1, 2, 4, 8)}
    assert list(unmet(invent(tmp_path, slow, "NVIDIA H200"))) == [
        "Decode: time over the H100's limit"
    ]


@pytest.mark.parametrize(
    ("ours", "status"),
    [({"1": 86, "16": 900}, "met"), ({"1": 84, "16": 900}, "missed"), ({"1": 99}, "incomplete")],
)
def test_the_serving_target(ours, status):
    rates = {"stock": {"1": 100, "16": 1000}, "ours": ours}
    servers = {name: {"tokens_per_second": rate} for name, rate in rates.items()}
    (verdict,) = serve_verdicts({"servers": servers, "workload": {"concurrency": [1, 16]}})
    assert verdict.status == status


def test_distinct_experts_are_counted_for_each_step_and_layer():
    first_step, second_step = [[0, 1], [1, 0], [1, 0]], [[0, 1], [2, 3], [3, 4]]
    routes = np.array([first_step, second_step]).transpose(1, 0, 2)[:, :, None]
    assert mean_distinct(routes) == (2 + 5) / 2


def test_the_chart_shows_the_files_figures(tmp_path):
    results = invent(tmp_path)
    lines = {line.get_label(): line for line in chart.draw(results.data, "uniform").axes[0].lines}
    assert list(lines["sglang-laguna"].get_ydata()) == [40 + n for n in cases.ALL_TOKENS]
    assert lines["All NVFP4 (best of Marlin, Humming)"].get_ydata()[0] == pytest.approx(0.9 * 41)
    chart.main([str(results.path), "--out", str(tmp_path / "chart.svg")])
    assert "<svg" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"card": "x"})])
def test_a_foreign_file_is_refused_by_name(tmp_path, capsys, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "other.json")])
    assert "other.json" in capsys.readouterr().err
