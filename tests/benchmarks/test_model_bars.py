import json

import pytest

from benchmarks.layer.cases import ALL_TOKENS
from benchmarks.model_bars import LAYER_LINEARS, linear_verdicts, serve_verdicts
from benchmarks.report import __main__ as report

FOUR = [(name, bits) for name in LAYER_LINEARS for bits in (4, 6)]


def linears(change=lambda row: None):
    """Invented times that meet every goal."""
    times = {"ours": 10, "portable": 11, "portable_100kb": 12, "bf16": 40, "exllamav3": 40}
    rows = [
        {"name": name, "bits": bits, "tokens": tokens, "us": dict(times)}
        for name, bits in [*FOUR, ("head", 6)]
        for tokens in ALL_TOKENS
    ]
    for row in rows:
        change(row)
    return {"card": "H100", "rows": rows}


def whole(**changes):
    """Invented figures that meet every goal. `changes` has those of a server that differ."""

    def server(rate, first_token):
        return {
            "tokens_per_second": {"1": rate, "4": 3 * rate, "16": 8 * rate, "64": 16 * rate},
            **{"first_token_ms": first_token, "weight_bytes": 2**35, "pack_bytes": 2**35},
            **{"distinct_experts": 120, "commit": "abc", "versions": {}, "card_id": "one"},
        }

    servers = {"packed": server(200, 200), "decoded": server(150, 200), "nvfp4": server(140, 300)}
    servers |= {"exllamav3": server(125, 800), "paired": server(250, 200)}
    return {
        "card": "H100",
        "layers": 48,
        "workload": {"requests": [1, 4, 16, 64], "long_prompt_tokens": 4096, "routed_requests": 16},
        "servers": {name: figures | changes.get(name, {}) for name, figures in servers.items()},
    }


def unmet(verdicts):
    return {verdict.title: verdict.status for verdict in verdicts if verdict.status != "met"}


@pytest.mark.parametrize("peer", ["bf16", "exllamav3"])
@pytest.mark.parametrize(
    ("what", "bits", "first", "last", "limits"),
    [
        ("Four linears", 4, 1, 4, (0.8, 0.7)),
        ("Four linears", 4, 8, 32, (1.0, 0.6)),
        ("Four linears", 4, 64, 512, (1.4, 0.7)),
        ("Four linears", 4, 1024, 8192, (1.25, 0.9)),
        ("Four linears", 6, 1, 4, (0.9, 0.8)),
        ("The head", 6, 1, 16, (0.6, 0.6)),
    ],
)
def test_each_linear_target_is_missed_just_past_its_limit(what, bits, first, last, limits, peer):
    def judged(slack):
        def change(row):
            chosen = (row["name"] == "head") == (what == "The head") and row["bits"] == bits
            if chosen and first <= row["tokens"] <= last:
                row["us"][peer] = 10 / (slack * limits[peer == "exllamav3"])

        return unmet(linear_verdicts(linears(change)))

    assert judged(0.995) == {}
    title = f"{what} at {bits} bits, {first} to {last} rows, ours over {peer}"
    assert judged(1.005) == {title: "missed"}


def test_the_four_are_summed_before_the_mean_is_taken():
    def change(row):
        if (row["name"], row["tokens"]) == ("o", 64):
            row["us"]["portable_100kb"] = 108

    verdict = linear_verdicts(linears(change))[-1]
    assert verdict.figure == pytest.approx((1.2**6 * 3.6) ** (1 / 7))
    assert (verdict.limit, verdict.status) == (1.4, "missed")


def test_a_linear_that_was_not_timed_leaves_its_target_open():
    def change(row):
        if (row["name"], row["bits"], row["tokens"]) == ("o", 6, 2):
            del row["us"]["exllamav3"]

    title = "Four linears at 6 bits, 1 to 4 rows, ours over exllamav3"
    assert unmet(linear_verdicts(linears(change))) == {title: "incomplete"}


@pytest.mark.parametrize(
    ("server", "field", "requests", "at_limit", "title"),
    [
        ("decoded", "tokens_per_second", "1", 200 / 1.08, "1 at a time, packed over decoded"),
        ("decoded", "tokens_per_second", "16", 1600, "16 at a time, packed over decoded"),
        ("nvfp4", "tokens_per_second", "16", 1600, "16 at a time, packed over nvfp4"),
        ("nvfp4", "tokens_per_second", "64", 3200, "64 at a time, packed over nvfp4"),
        ("exllamav3", "tokens_per_second", "1", 200 / 1.2, "1 at a time, packed over exllamav3"),
        ("nvfp4", "tokens_per_second", "1", 250 / 1.15, "1 at a time, paired over nvfp4"),
        ("packed", "first_token_ms", None, 224, "First token"),
        ("packed", "weight_bytes", None, 1.02 * 2**35, "Weights on the card"),
        ("packed", "distinct_experts", None, 1.03 * 120, "Distinct experts"),
        ("paired", "distinct_experts", None, 1.03 * 120, "Distinct experts a step, paired"),
    ],
)
def test_each_serving_target_is_missed_just_past_its_limit(
    server, field, requests, at_limit, title
):
    def judged(slack):
        value = slack * at_limit
        if requests:
            value = whole()["servers"][server][field] | {requests: value}
        return unmet(serve_verdicts(whole(**{server: {field: value}})))

    assert judged(0.995) == {}
    ((missed, status),) = judged(1.005).items()
    assert title in missed and status == "missed"


@pytest.mark.parametrize("requests", ["16", "64"])
def test_paired_is_held_to_more_than_nvfp4_under_load(requests):
    def judged(factor):
        rates = whole()["servers"]["paired"]["tokens_per_second"]
        rates[requests] = factor * whole()["servers"]["nvfp4"]["tokens_per_second"][requests]
        return list(unmet(serve_verdicts(whole(paired={"tokens_per_second": rates}))))

    assert judged(1.205) == []
    assert judged(1.195) == [f"Tokens a second, {requests} at a time, paired over nvfp4"]


def test_another_card_or_fewer_layers_prove_nothing():
    apart = unmet(serve_verdicts(whole(decoded={"card_id": "another"})))
    assert list(apart.values()) == ["not measured"] * 3
    assert {it.status for it in serve_verdicts(whole() | {"layers": 3})} == {"not measured"}


def test_the_report_prints_both_files_against_their_targets(tmp_path, capsys):
    def printed(*files):
        for number, data in enumerate(files):
            (tmp_path / f"{number}.json").write_text(json.dumps(data))
        status = report.main([str(tmp_path / f"{number}.json") for number in range(len(files))])
        return status, capsys.readouterr().out

    kernels = [{"name": "gemm", "calls": 96, "us": 900}, {"name": "norm", "calls": 4, "us": 9}]
    status, text = printed(linears(), whole(packed={"kernels": kernels}))
    assert status == 0
    assert "| ours | 40.0 | 40.0 |" in text and "| ours / bf16 | 0.25 |" in text
    assert (
        "| Tokens a second, 1 at a time | 200 | 150 | 140 | 125 | 250 | 1.33 | 1.60 | 1.43 | 1.79 |"
        in text
    )
    assert "| All kernels | 100 | 909 |" in text

    data = whole()
    data["servers"]["decoded"] = {"failure": "It hung.", "commit": "abc", "versions": {}}
    status, text = printed(data)
    assert status == 1 and "decoded failed. It hung." in text
