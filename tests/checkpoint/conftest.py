import json
import os
import shutil
from contextlib import contextmanager

import pytest
import typer
from safetensors import safe_open
from safetensors.torch import save_file
from typer.testing import CliRunner

from sglang_laguna.errors import LagunaError
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.writers import write_hybrid


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("TIER", "TAIL_DIR", "TIER_MAP", "UP_SCALE"):
        monkeypatch.delenv(f"LAGUNA_HYBRID_{name}", raising=False)


@pytest.fixture(autouse=True)
def own_hashes(monkeypatch, tmp_path_factory):
    """The kernels' cache stays the host's."""
    cache = tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.setattr("sglang_laguna.storage.digests.cache_folder", lambda: cache)


@pytest.fixture(scope="session")
def model():
    return RandomLaguna(hidden=128, dense_width=128, head_dim=16)


@pytest.fixture(scope="session")
def pristine(model, tmp_path_factory):
    """A compacted TR3 checkpoint that no test may change."""
    folder = tmp_path_factory.mktemp("pristine")
    write_hybrid(model, folder)
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    """A copy to damage."""
    return shutil.copytree(pristine, tmp_path / "model")


@pytest.fixture
def map_path(folder):
    return folder / "tail/laguna-tr3-tier-map.json"


@pytest.fixture(scope="session")
def edit_json():
    @contextmanager
    def edit(path):
        document = json.loads(path.read_text())
        yield document
        path.write_text(json.dumps(document))

    return edit


@pytest.fixture(scope="session")
def edit_tensors():
    """Rewrites a file with the safetensors package, which shares no code with our reader."""

    @contextmanager
    def edit(path):
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            metadata = file.metadata()
        yield tensors, metadata
        save_file(tensors, path, metadata)

    return edit


@pytest.fixture(scope="session")
def refused():
    """Expects our own error, on one line that holds each of `parts`."""

    @contextmanager
    def expect(*parts):
        with pytest.raises(LagunaError) as caught:
            yield
        message = str(caught.value)
        assert "\n" not in message
        for part in parts:
            assert os.fspath(part) in message

    return expect


@pytest.fixture(scope="session")
def run_command():
    def run(command, *arguments):
        app = typer.Typer()
        app.command()(command)
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return run
