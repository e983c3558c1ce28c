import pytest

from benchmarks.layer import low_latency
from benchmarks.layer.cases import Model
from benchmarks.report import __main__ as report
from sglang_laguna.bench.accuracy import WrongOutput
from sglang_laguna.storage.files import write_json
from tests.benchmarks.test_harness import CpuCard

SMALL = Model(128, 2, 128, 128)


def test_each_format_is_checked_and_timed():
    (row,) = low_latency.measure(CpuCard(), SMALL, [128])
    assert row["us"] == {"standard": 1, "bf16": 2, "fp8": 3}
    assert 0 < row["error"] < 5e-3


def test_rows_in_the_wrong_places_get_no_time(monkeypatch):
    scatter = low_latency.scatter_live_rows
    monkeypatch.setattr(low_latency, "scatter_live_rows", lambda *given: scatter(*given).roll(1, 1))
    with pytest.raises(WrongOutput):
        list(low_latency.measure(CpuCard(), SMALL, [128]))


@pytest.mark.parametrize(
    ("counts", "fp8", "status"),
    [((16, 128), 114, "met"), ((16, 128), 116, "missed"), ((16,), 114, "incomplete")],
)
def test_the_report_judges_both_wires_at_both_counts(tmp_path, capsys, counts, fp8, status):
    rows = [{"tokens": it, "us": {"standard": 100, "bf16": 105, "fp8": fp8}} for it in counts]
    data = {"card": "Test Card", "versions": {}, "commit": "abc", "low_latency": rows}
    write_json(tmp_path / "results.json", data)
    assert report.main([str(tmp_path / "results.json")]) == (status != "met")
    assert f"| {status} |" in capsys.readouterr().out
