"""Finding the map and the tail."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import sglang_laguna
from sglang_laguna.checkpoint.dummy import DummyLayers
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.layouts.published.settings import TAIL_DIR, TIER, TIER_MAP
from sglang_laguna.checkpoint.markers import UNFINISHED_MARKER
from sglang_laguna.checkpoint.placement import WHOLE
from sglang_laguna.testing.writers import write_hybrid


@pytest.fixture(scope="module")
def loads(pristine):
    expected = open_checkpoint(pristine).read_layer(2)

    def check(model_path):
        found = open_checkpoint(model_path).read_layer(2)
        same_hot = torch.equal(found.hot[0].up.codes, expected.hot[0].up.codes)
        return same_hot and torch.equal(found.tail[0].up.trellis, expected.tail[0].up.trellis)

    return check


@pytest.mark.parametrize("place", [".", "a", "a/b [1]"])
def test_the_map_is_found_up_to_two_levels_down(folder, loads, place):
    moved = shutil.move(folder / "tail", folder.parent)
    shutil.copytree(moved, folder / place, dirs_exist_ok=True)
    shutil.copytree(moved, folder / ".cache")
    assert loads(folder)


def test_no_map_says_what_to_set(folder, refused):
    (folder / "a/b").mkdir(parents=True)
    shutil.move(folder / "tail", folder / "a/b")
    with refused(folder, "no laguna-*-tier-map.json", TAIL_DIR, TIER_MAP):
        open_checkpoint(folder)


def test_the_tier_chooses_between_maps(model, tmp_path, monkeypatch, refused):
    for tier in ("TR3", "TR2"):
        write_hybrid(replace(model, tier=tier), tmp_path, weights=False)
    with refused("tail/laguna-tr2-tier-map.json, tail/laguna-tr3-tier-map.json", TIER):
        open_checkpoint(tmp_path)
    for value in ("tr2", "Tr3"):
        monkeypatch.setenv(TIER, value)
        assert open_checkpoint(tmp_path, weights=False).layout.tier_map.tier == value.upper()


def test_a_tier_that_is_not_there_names_those_that_are(model, folder, monkeypatch, refused):
    monkeypatch.setenv(TIER, "TR2")
    with refused("no laguna-tr2-tier-map.json", f"set {TIER} to one that is here: TR3."):
        open_checkpoint(folder)
    write_hybrid(replace(model, tier="TR2"), folder, compact=False)
    shutil.rmtree(folder / "tail/tr2")
    with refused("no tr2/ for TR2", f"set {TIER} to one that is here: TR3."):
        open_checkpoint(folder)


def test_the_published_launch_settings(folder, tmp_path, monkeypatch, loads):
    monkeypatch.setenv(TIER, "TR3")
    monkeypatch.setenv(TAIL_DIR, str(shutil.move(folder / "tail", tmp_path)))
    monkeypatch.setenv("LAGUNA_HYBRID_MODEL_DIR", "/nowhere")
    monkeypatch.setenv("LAGUNA_HYBRID_TRELLIS_CHUNK", "128")
    assert loads(folder)
    shutil.move(tmp_path / "tail/laguna-tr3-tier-map.json", tmp_path / "mine.json")
    monkeypatch.setenv(TIER_MAP, str(tmp_path / "mine.json"))
    assert loads(folder)


def test_a_map_alone_names_its_folder_and_empty_settings_are_unset(folder, monkeypatch, loads):
    tail = shutil.move(folder / "tail", folder.parent)
    monkeypatch.setenv(TIER_MAP, f"{tail}/laguna-tr3-tier-map.json")
    monkeypatch.setenv(TIER, "")
    monkeypatch.setenv(TAIL_DIR, "")
    assert loads(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({TIER: "TR9"}, f"{TIER} is 'TR9'"),
        ({TIER: "TR2"}, "no laguna-tr2-tier-map.json"),
        ({TIER: "TR2", TIER_MAP: "tail/laguna-tr3-tier-map.json"}, f"is TR3, but {TIER} is TR2"),
        ({TAIL_DIR: "typo"}, f"{TAIL_DIR} does not name a folder"),
        ({TIER_MAP: "typo.json"}, "typo.json: the file is missing"),
        ({TIER_MAP: "tail"}, "not a regular file"),
    ],
)
def test_a_wrong_setting_is_refused(pristine, monkeypatch, refused, settings, cause):
    monkeypatch.chdir(pristine)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with refused(cause):
        open_checkpoint(".")


def test_a_read_only_snapshot_of_links_under_a_home_with_spaces(
    folder, tmp_path, monkeypatch, loads
):
    home = tmp_path / "my home é"
    (blobs := home / "blobs").mkdir(parents=True)
    snapshot = shutil.move(folder, home / "the model [v2]")
    for number, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(blobs / str(number)))
    paths = sorted(home.rglob("*"))
    for path in paths:
        path.chmod(0o555)
    monkeypatch.setenv("HOME", str(home))
    assert loads("~/the model [v2]/")
    monkeypatch.setenv(TIER_MAP, "~/the model [v2]/tail/laguna-tr3-tier-map.json")
    assert loads("~/the model [v2]")
    assert sorted(home.rglob("*")) == paths


def test_an_unfinished_conversion_is_refused_even_as_a_tail(folder, pristine, monkeypatch, refused):
    (folder / UNFINISHED_MARKER).touch()
    (folder / "config.json").unlink()
    with refused(folder, "unfinished"):
        open_checkpoint(folder)
    monkeypatch.setenv(TAIL_DIR, str(folder / "tail"))
    with refused(folder, "unfinished"):
        open_checkpoint(pristine)


def test_dummy_weights_need_only_a_config_and_a_map(model, tmp_path, refused):
    write_hybrid(model, tmp_path, weights=False)
    layer = DummyLayers(open_checkpoint(tmp_path, weights=False)).layer(2, WHOLE, "cpu")
    assert set(layer.hot[0].ids) == set(model.tier_map().layers[2].hot)
    with refused(tmp_path, "no safetensors"):
        open_checkpoint(tmp_path)


def test_load_layer_refuses_what_is_not_a_hybrid_layer(pristine, refused):
    for index in (0, 3, -1):
        with refused(f"no entry for layer {index}"):
            sglang_laguna.load_layer(pristine, index, "cpu")
    for path in (pristine / "typo", pristine / "config.json", "./a/b", "a/b/c"):
        with refused(path, "neither a folder nor a hub id"):
            sglang_laguna.load_layer(path, 1, "cpu")


def test_load_layer_never_falls_back_to_the_cpu(pristine, monkeypatch, refused):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with refused("no CUDA GPU"):
        sglang_laguna.load_layer(pristine, 1)


def test_importing_costs_nothing_and_the_api_starts_neither_cuda_nor_sglang():
    script = """
import sys, sglang_laguna
assert "torch" not in sys.modules
sglang_laguna.load_layer
assert "sglang" not in sys.modules and not sys.modules["torch"].cuda.is_initialized()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
