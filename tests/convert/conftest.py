import functools

import pytest
import torch

from sglang_laguna.convert.quantizers import trellis
from tests.convert import beam_search, cases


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
def out(tmp_path):
    return tmp_path / "hybrid model"


class CpuEncoder:
    """Takes exllamav3's place, and keeps the Hessians that it is given."""

    def __init__(self):
        self.hessians = []
        self.quantize = beam_search.quantize_batch

    @property
    def experts(self):
        return len(self.hessians) // 2

    def __call__(self, weights, hessians, arguments):
        given = [hessian["H"].clone() for hessian in hessians]
        results = self.quantize(weights, hessians, arguments)
        self.hessians += given
        return results


@pytest.fixture
def encoder(monkeypatch):
    fake = CpuEncoder()
    monkeypatch.setattr(trellis, "require_encoder", lambda: None)
    monkeypatch.setattr(trellis, "load_encoder", lambda: trellis.Encoder(fake, torch.device("cpu")))
    return fake
