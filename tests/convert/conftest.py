import functools
import hashlib
import random
import sys

import pytest

from sglang_laguna.convert.quantizers import trellis
from sglang_laguna.convert.stages import encode, linears
from tests.backend.conftest import cleanup, serve
from tests.convert import cases

__all__ = ["cleanup", "serve"]


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """The folder of a small model of some kind, written once. Tests must not change it."""

    @functools.cache
    def source(kind="nvfp4"):
        folder = tmp_path_factory.mktemp(kind)
        cases.write_source(kind, folder)
        return folder

    return source


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return cases.write_text(tmp_path_factory.mktemp("text") / "calibration.txt")


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """A package in the place of exllamav3, with two files of 20 passages. Gives their folder."""
    folder = tmp_path / "site/exllamav3/conversion/standard_cal_data"
    folder.mkdir(parents=True)
    (folder.parents[1] / "__init__.py").write_text("raise ImportError('would compile')")
    for name in ("c4", "wiki"):
        rng = random.Random(name)
        lines = ("".join(rng.choices("0123456789", k=1500)) + "\n" for _ in range(20))
        (folder / f"{name}.utf8").write_text("".join(lines))
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "exllamav3", raising=False)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "hybrid model"


class Encoder:
    """The real one, which keeps its tasks, and does not encode the same matrix twice a session."""

    def __init__(self, results):
        self.tasks, self._results = [], results

    @property
    def experts(self):
        return len(self.tasks) // 2

    def __call__(self, tasks, encoding, search):
        self.tasks += tasks
        return [self._one(task, encoding, search) for task in tasks]

    def _one(self, task, encoding, search):
        given = (t for t in (task.weight, *task.hessians, task.shared) if t is not None)
        data = b"".join(tensor.cpu().numpy().tobytes() for tensor in given)
        key = hashlib.sha256(data).digest(), task.seed, encoding
        if key not in self._results:
            (self._results[key],) = trellis.encode_matrices([task], encoding, search)
        return self._results[key]


@pytest.fixture(scope="session")
def encoded_matrices():
    return {}


@pytest.fixture
def encoder(monkeypatch, encoded_matrices):
    monkeypatch.setattr(encode, "encode_matrices", recorder := Encoder(encoded_matrices))
    recorder.linears = Encoder(encoded_matrices)
    monkeypatch.setattr(linears, "encode_matrices", recorder.linears)
    return recorder
