from benchmarks.startup.opening import measure


def test_800_000_tensors_open_within_30_seconds_and_2_gb():
    """By CPU time, since other tests share the cores."""
    result = measure(layers=81)
    print(result)
    assert result["tensors"] > 800_000
    assert result["cpu_seconds"] < 30 and result["peak_gb"] < 2
