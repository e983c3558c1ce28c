"""A rerun goes on as recorded, and no run deletes what another needs."""

import os
import shutil
import threading
from pathlib import Path

import pytest

from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.stages import encode
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage import hub
from sglang_laguna.storage.files import read_json
from tests.convert.cases import contents, convert, later

PLAN = {"bpw": 3.3, "linear_bits": 4}


class Killed(BaseException):
    pass


def killed(*arguments):
    raise Killed


def rerun(source, out, **options):
    """With no option but these."""
    return later(None, source, out, **options)


@pytest.fixture
def source(sources):
    return sources("qwen")


@pytest.fixture
def expected(encoder, source, text, tmp_path):
    convert(source, tmp_path / "undisturbed", text, **PLAN)
    encoder.tasks.clear()
    return contents(tmp_path / "undisturbed")


def test_a_bare_rerun_takes_every_recorded_option(encoder, expected, source, text, tmp_path, out):
    work = tmp_path / "scratch"
    assert not convert(source, out, text, work=work, keep_work=True, layers="0", **PLAN)
    before = contents(work)
    for options, change in [
        ({"tier": "TR3"}, "--bpw was 3.3, is now not set"),
        ({"bpw": 4.0}, "--bpw was 3.3, is now 4.0"),
        ({"linear_bits": 16}, "--linear-bits was 4, is now 16"),
        ({"work": tmp_path / "other"}, "name it with --work"),
    ]:
        with pytest.raises(LagunaError, match=change):
            rerun(source, out, **options)
    assert contents(work) == before
    assert rerun(source, out)
    assert contents(out) == expected and len(encoder.tasks) == 16
    assert rerun(source, out, work=work) and len(list(work.rglob("expert-*"))) == 16
    with pytest.raises(LagunaError, match=r"finished model.*--linear-bits was 4, is now 5"):
        rerun(source, out, linear_bits=5)


def test_a_calibration_goes_on_without_its_text(expected, source, text, tmp_path, out, monkeypatch):
    copy = Path(shutil.copy(text, tmp_path))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(StreamedModel, "retreat", killed)
        convert(source, tmp_path / "moved", copy, **PLAN)
    copy.unlink()
    (tmp_path / "moved").rename(out)
    assert rerun(source, out)
    assert contents(out) == expected and not (tmp_path / "moved").exists()


def test_a_hub_model_stays_at_the_commit_that_was_begun(
    encoder, source, text, tmp_path, out, monkeypatch
):
    snapshots, latest = tmp_path / "models--us--tiny/snapshots", ["abc"]
    shutil.copytree(source, snapshots / "abc")
    monkeypatch.setattr(hub, "_ask_hub", lambda repo, at, *_, **__: snapshots / (at or latest[0]))
    convert("us/tiny", out, text, layers="0", **PLAN)
    latest[0] = "def"
    assert rerun("us/tiny", out) and rerun("us/tiny", out)


def test_another_output_inherits_no_plan_option(encoder, source, text, tmp_path, out):
    work = tmp_path / "scratch"
    convert(source, tmp_path / "first", text, work=work, layers="0", rates="3", **PLAN)
    for stage in (Stage.CALIBRATE, None):
        convert(source, out, text, work=work, bpw=3.3, stage=stage)
    settings = read_json(out / "config.json")["laguna_hybrid"]["settings"]
    assert (settings["rates"], settings["linear_bits"]) == ([], 6)


def test_the_last_output_to_finish_deletes_the_scratch(
    encoder, expected, source, text, tmp_path, out, capsys
):
    work = tmp_path / "scratch"
    convert(source, out, text, work=work, layers="0", **PLAN)
    assert convert(source, tmp_path / "second", text, work=work)
    assert f"{out} may still need it" in capsys.readouterr().out
    encoder.tasks.clear()
    assert rerun(source, out)
    assert contents(out) == expected and len(encoder.tasks) == 8 and not work.exists()


@pytest.mark.parametrize("second", ["hybrid model", "another"])
def test_two_runs_at_once_both_succeed(
    encoder, expected, source, text, tmp_path, out, monkeypatch, second
):
    both_are_encoding, seen, results = threading.Barrier(2, timeout=120), set(), []
    work = tmp_path / "scratch"

    def side_by_side(*arguments):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            both_are_encoding.wait()
        return encoder(*arguments)

    def run(target):
        results.append(convert(source, target, text, work=work, **PLAN))

    convert(source, out, text, work=work, stage=Stage.CALIBRATE, **PLAN)
    monkeypatch.setattr(encode, "encode_matrices", side_by_side)
    threads = [threading.Thread(target=run, args=[it]) for it in (out, tmp_path / second)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert results == [True, True] and len(encoder.tasks) == 16 and not work.exists()
    assert contents(out) == contents(tmp_path / second) == expected


def test_a_clean_up_that_is_killed_anywhere_is_finished(expected, source, text, out, monkeypatch):
    def then_die(delete):
        def deleting(*arguments, **options):
            delete(*arguments, **options)
            if (out / "config.json").exists() and not list(out.glob("*unfinished")):
                raise Killed

        return deleting

    # pytest deletes this test's folder before it undoes the fixture's patches.
    with monkeypatch.context() as patch:
        for name in ("unlink", "rmdir"):
            patch.setattr(os, name, then_die(getattr(os, name)))
        with pytest.raises(Killed):
            convert(source, out, text, **PLAN)
        patch.setattr("sglang_laguna.convert.work.guards.require_whole", lambda out: None)
        kills = 0
        while (out / "work").exists() and (kills := kills + 1) < 100:
            with pytest.raises(Killed):
                rerun(source, out)
    assert 20 < kills < 100 and contents(out) == expected
