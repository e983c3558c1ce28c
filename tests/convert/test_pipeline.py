import os
import shutil
from types import SimpleNamespace

import pytest

from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert.options import Stage
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.stages import encode
from sglang_laguna.convert.work import disk
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import read_json, write_json
from tests.convert.cases import contents, convert, later, write_text


class Killed(BaseException):
    pass


@pytest.fixture
def expected(encoder, sources, text, tmp_path):
    """The files of an undisturbed conversion."""
    convert(sources(), tmp_path / "undisturbed", text)
    encoder.tasks.clear()
    return contents(tmp_path / "undisturbed")


@pytest.mark.parametrize(("options", "tasks"), [({}, 12), ({"bpw": 3.5}, 16)], ids=["tier", "bpw"])
def test_killed_after_every_write_it_resumes_to_the_same_result(
    encoder, sources, text, tmp_path, out, monkeypatch, options, tasks
):
    source = sources("qwen" if options else "bf16")
    convert(source, tmp_path / "undisturbed", text, **options)
    encoder.tasks.clear()
    encoder.linears.tasks.clear()
    monkeypatch.setattr(encode, "batch_size", lambda *sizes: 1)
    rename, written = os.replace, []

    def rename_then_die(partial, path):
        rename(partial, path)
        if path not in written:
            written.append(path)
            path.with_name(f".{path.name}.0.partial").write_text("the next write, cut short")
            raise Killed

    monkeypatch.setattr(os, "replace", rename_then_die)
    for _ in range(100):
        try:
            convert(source, out, text, **options)
            break
        except Killed:
            assert (out / "config.json").exists() == (written[-1].name == "config.json")
            with pytest.raises(LagunaError, match="unfinished"):
                open_checkpoint(out)
    assert len(written) > 25
    assert contents(out) == contents(tmp_path / "undisturbed")
    assert (len(encoder.tasks), len(encoder.linears.tasks)) == (tasks, 9 if options else 0)


def test_stages_and_layers_can_be_split_between_hosts(expected, sources, text, tmp_path, out):
    for layers in ("2", "1"):
        assert not convert(sources(), out, text, stage=Stage.CALIBRATE, layers=layers)
        assert not later(Stage.PLAN, sources(), out, layers=layers)
    other = tmp_path / "other host"
    shutil.copytree(
        out / "work", other / "work", ignore=shutil.ignore_patterns("layer-01", "state*")
    )
    later(Stage.ENCODE, "not/here", other, layers="2")
    later(Stage.ENCODE, sources(), out, layers="1")
    assert not later(Stage.PACK, sources(), out, layers="1")
    with pytest.raises(LagunaError, match="not fully encoded: 2; run --stage encode"):
        later(Stage.PACK, sources(), out)
    shutil.copytree(other / "tail", out / "tail", dirs_exist_ok=True)
    assert later(Stage.PACK, sources(), out)
    assert contents(out) == expected


def test_calibration_goes_on_from_the_last_layer(sources, text, out, monkeypatch):
    advance, layers = StreamedModel.advance, []

    def counted(self, hidden, index, experts=None):
        layers.append(index)
        advance(self, hidden, index, experts)

    monkeypatch.setattr(StreamedModel, "advance", counted)
    for chosen in ("1", "all", "all"):
        convert(sources(), out, text, stage=Stage.CALIBRATE, layers=chosen)
    assert layers == [0, 1, 2]


@pytest.mark.parametrize("finished", [False, True])
def test_other_settings_are_refused_and_nothing_changes(
    encoder, sources, text, tmp_path, out, finished
):
    convert(sources(), out, text, layers=None if finished else "1")
    before, other_text = contents(out), write_text(tmp_path / "other.txt", seed=1)
    for source, file, options in [
        (sources(), text, {"tier": "TR2"}),
        (sources(), text, {"tokens": 500}),
        (sources(), other_text, {}),
        (sources("mixed"), text, {}),
        (sources("mixed"), None, {"stage": Stage.PACK}),
        (sources(), None, {"stage": Stage.ENCODE, "tier": "TR2"}),
    ]:
        with pytest.raises(LagunaError, match=r"other settings|finished model"):
            convert(source, out, file, **options)
    assert contents(out) == before
    assert convert(sources(), out, text)
    assert encoder.experts == 6


def test_the_plan_may_change_until_something_is_made_from_it(expected, sources, text, out):
    convert(sources(), out, text, stage=Stage.CALIBRATE)
    convert(sources(), out, text, stage=Stage.PLAN, expert_gib=1.0)
    convert(sources(), out, text, tier="TR3")
    assert contents(out) == expected


@pytest.mark.parametrize("pattern", ["tail/tr3/layer-01/*", "model-00002*"])
@pytest.mark.parametrize("fault", ["truncated", "foreign"])
def test_a_bad_leftover_is_named_and_can_be_redone(
    encoder, expected, sources, text, tmp_path, out, pattern, fault
):
    convert(sources(), out, text, layers="1")
    path = min(out.glob(pattern))
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        convert(sources(), tmp_path / "foreign", text, min_routed_tokens=9)
        shutil.copy(tmp_path / "foreign" / path.relative_to(out), path)
    with pytest.raises(LagunaError, match=f"{path.name}: .* Delete it"):
        convert(sources(), out, text)
    path.unlink()
    convert(sources(), out, text)
    assert contents(out) == expected


def test_a_work_folder_elsewhere_is_found_again(encoder, expected, sources, text, tmp_path, out):
    convert(sources(), out, text, layers="1", work=tmp_path / "scratch")
    with pytest.raises(LagunaError, match="name it with --work"):
        convert(sources(), out, text, work=out / "work")
    convert(sources(), out, text)
    assert contents(out) == expected
    assert not (tmp_path / "scratch").exists()


def test_one_calibration_serves_two_outputs(encoder, sources, text, tmp_path, out, monkeypatch):
    work = tmp_path / "scratch"
    convert(sources(), out, text, work=work, keep_work=True)
    monkeypatch.setattr(StreamedModel, "advance", pytest.fail)
    convert(sources(), tmp_path / "second", text, work=work, hot_layers="2", layers="1")
    convert(sources(), out, text, work=work)  # finished, and the scratch is no longer its own
    assert convert(sources(), tmp_path / "second", text, work=work, hot_layers="2")
    assert not open_checkpoint(tmp_path / "second").tiers(2)[1]


@pytest.mark.parametrize("keep_work", [True, False])
def test_an_unfinished_output_outlives_another_that_shares_its_work_folder(
    encoder, expected, sources, text, tmp_path, out, keep_work
):
    work = tmp_path / "scratch"
    convert(sources(), out, text, work=work, layers="1")
    assert convert(sources(), tmp_path / "second", text, work=work, tier="TR2", keep_work=keep_work)
    encoder.tasks.clear()
    with pytest.raises(LagunaError, match="tier was TR3, is now TR2"):
        convert(sources(), out, text, work=work, tier="TR2")
    assert convert(sources(), out, text, work=work)
    assert contents(out) == expected
    assert encoder.experts == 3


@pytest.mark.parametrize(
    "name", ["stats.json", "split.json", "inputs.safetensors", "tail-weights.safetensors"]
)
def test_a_work_file_of_another_conversion_is_refused(encoder, sources, text, tmp_path, out, name):
    other = tmp_path / "other"
    for source, folder in ((sources(), out), (sources("mixed"), other)):
        convert(source, folder, text, stage=Stage.CALIBRATE)
        later(Stage.PLAN, source, folder)
    shutil.copy(other / "work/layer-01" / name, out / "work/layer-01")
    with pytest.raises(LagunaError, match=f"{name} comes from another conversion"):
        convert(sources(), out, text)
    assert not (out / "config.json").exists()


def test_a_stage_changes_only_the_options_that_it_is_given(encoder, sources, text, out, capsys):
    convert(sources(), out, text, stage=Stage.CALIBRATE, tier="TR2", keep_layers="2")
    convert(sources(), out, None, stage=Stage.PLAN, min_routed_tokens=9)
    assert "changed: --min-routed-tokens was 8, is now 9." in capsys.readouterr().out
    later(Stage.ENCODE, sources(), out, tier="TR2")
    assert later(Stage.PACK, sources(), out)
    hybrid = open_checkpoint(out)
    assert (hybrid.layout.tier_map.layers[1].bits, hybrid.kept_layers) == (2, [2])


def test_a_router_that_transformers_would_get_wrong_is_refused(sources, text, tmp_path, out):
    source = shutil.copytree(sources(), tmp_path / "source")
    config = read_json(source / "config.json") | {"moe_router_score_func": "sqrtsoftplus"}
    write_json(source / "config.json", config)
    with pytest.raises(LagunaError, match="moe_router_score_func"):
        convert(source, out, text, stage=Stage.CALIBRATE)


def test_disk_space_is_checked_first_and_closely(
    encoder, sources, text, tmp_path, out, monkeypatch
):
    convert(sources(), tmp_path / "measured", text, keep_work=True)
    used = sum(path.stat().st_size for path in (tmp_path / "measured").rglob("*.safetensors"))
    space = SimpleNamespace(free=used)
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda path: space)
    with pytest.raises(LagunaError, match="GiB free, and this needs"):
        convert(sources(), out, text)
    assert not out.exists()
    space.free = int(1.5 * used)
    assert convert(sources(), out, text)


def test_it_never_writes_into_the_source_or_among_other_files(
    encoder, sources, text, tmp_path, out
):
    (tmp_path / "link").symlink_to(sources())
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("mine")
    before = contents(sources())
    for target, work, message in [
        (sources(), None, "lies in the source"),
        (tmp_path / "link" / "out", None, "lies in the source"),
        (out, sources() / "work", "lies in the source"),
        (tmp_path / "mine", None, "not empty"),
        (out, tmp_path / "mine", "not empty"),
        (out, out, "must not hold the output"),
        (tmp_path / "mine" / "config.json", None, "Not a directory"),
    ]:
        with pytest.raises(LagunaError, match=message):
            convert(sources(), target, text, work=work)
    assert contents(sources()) == before
    assert (tmp_path / "mine" / "config.json").read_text() == "mine"


def test_a_stage_names_the_one_that_must_come_first(encoder, sources, text, out):
    with pytest.raises(LagunaError, match="run --stage calibrate first"):
        later(Stage.PLAN, sources(), out)
    convert(sources(), out, text, stage=Stage.CALIBRATE)
    with pytest.raises(LagunaError, match="run --stage plan first"):
        later(Stage.ENCODE, sources(), out)
