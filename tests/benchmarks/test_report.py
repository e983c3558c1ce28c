import json

import pytest

from benchmarks.bars import build_verdicts, layer_verdicts
from benchmarks.layer import cases
from benchmarks.layer.events import Failed, Floors, Machine, Step, Timed
from benchmarks.layer.results import Results
from benchmarks.report import __main__ as report
from benchmarks.report import chart

# Invented times, relative to ours, that meet every target.
RELATIVE = {
    **{"ours": 1, "portable": 1.05, "int8": 0.9, "portable_int8": 0.87, "portable_100kb": 1.2},
    **{"exllamav3": 2.1, "marlin": 1.5, "humming": 1.4},
}


def invent(folder, changes=None, tier="mixed", workspace=2**26, resident=1000, card="H200"):
    """`changes` maps (runner, tokens) to a factor on `tier`'s uniform time, or to an excuse."""
    results = Results(folder, "abc")
    results.add(Machine(f"NVIDIA {card}", {"torch": "2"}, 3e12, 7e14))
    for case in cases.usual_cases():
        results.add(Floors(case, 10, case.tokens / 4, 1000))
        chosen = case.is_headline and (case.tier, case.routing) == (tier, "uniform")
        for runner, relative in RELATIVE.items():
            change = (changes or {}).get((runner, case.tokens), 1) if chosen else 1
            if isinstance(change, str):
                results.add(Failed(Step(runner, (case,), "other"), change))
                change = 1
            us = (40 + case.tokens) * relative * change
            results.add(Timed(Step(runner, (case,), "only"), us, 0.001, workspace, resident))
    results.save()
    return results


def unmet(results):
    return {v.title: v.status for v in layer_verdicts(results.data) if v.status != "met"}


def test_the_report_passes_only_when_every_target_is_met(tmp_path, capsys):
    assert report.main([str(invent(tmp_path).path)]) == 0
    assert "| Ours | 41 | 42 | 44 |" in capsys.readouterr().out
    assert report.main([str(invent(tmp_path, {("ours", 4): 0.8}).path)]) == 1
    assert "missed at: laguna-s tp1 mixed uniform 4 (1.19" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("tier", "runner", "tokens", "points", "margin", "title"),
    [
        ("paired", "humming", 128, 8, 0.75 * 1.4, "paired, 1 to 128 rows, over best NVFP4"),
        ("paired", "humming", 256, 3, 0.9 * 1.4, "paired, 256 to 1024 rows, over best NVFP4"),
        ("paired", "humming", 2048, 3, 0.94 * 1.4, "paired, 2048 to 8192 rows, over best NVFP4"),
        ("paired", "humming", 8192, 2, 0.7 * 1.4 / 0.9, "paired, int8, 4096 to 8192 rows"),
        ("paired", "marlin", 2048, 3, 0.75 / 0.7, "paired, portable, 2048 to 8192 rows"),
        ("paired", "marlin", 4096, 2, 0.6 / 0.58, "paired, portable int8, 4096 to 8192 rows"),
        ("paired", "portable", 32, 3, 1.4 * 1.05 / 1.2, "paired, portable 100kb, 16 to 64 rows"),
        ("mixed", "humming", 256, 14, 1.0 * 1.4, "mixed, 1 to 8192 rows, over best NVFP4"),
        ("mixed", "humming", 8192, 2, 0.75 * 1.4 / 0.9, "mixed, int8, 4096 to 8192 rows"),
        ("mixed", "marlin", 2048, 3, 0.75 / 0.7, "mixed, portable, 2048 to 8192 rows, over Marlin"),
        ("mixed", "marlin", 4096, 2, 0.6 / 0.58, "mixed, portable int8, 4096 to 8192 rows"),
        ("K3-mul1", "humming", 4, 3, 0.78 * 1.4, "K3-mul1, 1 to 4 rows, over best NVFP4"),
        ("K3-mul1", "portable", 64, 3, 1.4 * 1.05 / 1.2, "K3-mul1, portable 100kb, 16 to 64 rows"),
        ("K3-mul1", "humming", 8, 14, 1.0 * 1.4, "K3-mul1, 1 to 8192 rows, over best NVFP4"),
        ("K4-mcg", "humming", 1, 14, 1.03 * 1.4, "K4-mcg, 1 to 8192 rows, over best NVFP4"),
        ("TR3", "humming", 1, 14, 1.05 * 1.4, "TR3, 1 to 8192 rows, over best NVFP4"),
        ("TR2", "humming", 8192, 14, 0.94 * 1.4, "TR2, 1 to 8192 rows, over best NVFP4"),
        ("K4-mcg", "exllamav3", 8, 14, 0.5 * 2.1, "K4-mcg, 1 to 8192 rows, over exllamav3"),
    ],
)
def test_each_mean_is_missed_just_past_its_limit(
    tmp_path, tier, runner, tokens, points, margin, title
):
    def quicker_peer(slack):
        return unmet(invent(tmp_path, {(runner, tokens): (slack * margin) ** -points}, tier))

    assert quicker_peer(0.995) == {}
    ((missed, status),) = quicker_peer(1.005).items()
    assert (missed[: len(title)], status) == (title, "missed")


def test_an_h100_has_its_own_limit_for_a_few_rows(tmp_path):
    quicker = {("humming", 1): (0.79 * 1.4) ** -8}
    assert unmet(invent(tmp_path, quicker, "paired", card="H100 80GB HBM3")) == {}
    assert len(unmet(invent(tmp_path, quicker, "paired"))) == 1


def test_a_tier_that_the_file_lacks_is_not_measured(tmp_path):
    data = invent(tmp_path).data
    data["rows"] = [row for row in data["rows"] if row["tier"] != "paired"]
    verdicts = [it for it in layer_verdicts(data) if it.title.startswith("paired")]
    assert {(it.status, it.figure) for it in verdicts} == {("not measured", None)}


def test_a_stock_pack_is_held_to_tr3(tmp_path):
    quicker = {("ours", tokens): 0.9 for tokens in cases.ALL_TOKENS}
    assert unmet(invent(tmp_path, quicker, "TR3")) == {"K3-mul1 over TR3": "missed"}


def test_the_memory_and_build_targets(tmp_path):
    assert unmet(invent(tmp_path, workspace=768 * 2**20, resident=1030)) == {}
    assert list(unmet(invent(tmp_path, workspace=769 * 2**20, resident=1031))) == [
        "paired, workspace for 8192 rows, MiB",
        "mixed, workspace for 8192 rows, MiB",
        "Resident over stored bytes",
    ]
    builds = [{"encodings": ["nvfp4"], "seconds": seconds} for seconds in (119, 121)]
    assert [build_verdicts(build)[0].status for build in builds] == ["met", "missed"]


def test_a_peer_that_was_not_seen_at_its_best_proves_nothing(tmp_path):
    results = invent(tmp_path, {("humming", 16): "it crashed"})
    assert unmet(results) == {"mixed, 1 to 8192 rows, over best NVFP4": "incomplete"}


def test_the_chart_shows_the_files_figures(tmp_path):
    results = invent(tmp_path)
    lines = {line.get_label(): line for line in chart.draw(results.data, "uniform").axes[0].lines}
    assert list(lines["sglang-laguna"].get_ydata()) == [40 + n for n in cases.ALL_TOKENS]
    assert lines["All NVFP4 (best of Marlin, Humming)"].get_ydata()[0] == pytest.approx(1.4 * 41)
    chart.main([str(results.path), "--out", str(tmp_path / "chart.svg")])
    assert "<svg" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"card": "x"})])
def test_a_foreign_file_is_refused_by_name(tmp_path, capsys, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "other.json")])
    assert "other.json" in capsys.readouterr().err
