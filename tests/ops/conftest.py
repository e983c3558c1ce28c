"""Runs a test on each kernel, on the host's emulator and on a GPU."""

import os
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch

from sglang_laguna.ops import cuda, jit
from sglang_laguna.ops.layer import pack_layer
from sglang_laguna.ops.moe import cast_output, fused_moe
from sglang_laguna.ops.options import PLAIN
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.schedule import (
    DECODE,
    DECODE_APART,
    DECODE_ROUTES,
    SHORT_ROWS,
    TALL_ROWS,
    stream_schedule,
    tiled_schedule,
)
from tests.ops.cases import USUAL, assert_close
from tests.ops.emulator.build import build_for_host
from tests.ops.linears import METHODS, linear_path

# A batch's size would choose among these. Forcing each lets small batches reach all of them.
KERNELS = {
    "decode_apart": ("decode", DECODE_APART),
    "decode": ("decode", DECODE),
    "stream": ("stream",),
    "tiled_short": ("tiled", SHORT_ROWS),
    "tiled_tall": ("tiled", TALL_ROWS),
    "hopper_short": ("hopper", SHORT_ROWS),
    "hopper_tall": ("hopper", TALL_ROWS),
}
INT8_KERNELS = {
    "tiled_int8": ("tiled", TALL_ROWS, True),
    "hopper_int8": ("hopper", TALL_ROWS, True),
}
# Small enough to cut a test's batch into several chunks and windows.
REUSED_BYTES = 200_000


@dataclass
class Path:
    device: torch.device
    int8: bool = False

    def prepare(self, weights):
        return pack_layer(weights, self.device)

    def run(self, weights, batch, options=PLAIN, workspace=None):
        batch = [tensor.to(self.device) for tensor in batch]
        return fused_moe(*batch, self.prepare(weights), workspace, options)

    def check(self, weights, batch, options=PLAIN, workspace=None):
        out = cast_output(self.run(weights, batch, options, workspace), batch[0].dtype)
        modelled = replace(options, int8=self.int8)
        assert_close(out, reference_moe(*batch, weights, modelled, torch.float64))
        return out.cpu()


@pytest.fixture(scope="session")
def emulator_folder(tmp_path_factory):
    """One for all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "emulator"


@pytest.fixture(scope="session")
def load_emulated(emulator_folder):
    @cache
    def load(device, encodings, int8):
        module = build_for_host(jit.Target(jit.HOPPER, encodings, int8), emulator_folder)
        return cuda.Kernels(module, cuda.Card(2, 228 << 10, is_hopper=True), encodings, int8)

    return load


def _make_path(name, request, monkeypatch):
    place, _, kernel = name.partition("-")
    if kernel:
        method, *shape = (KERNELS | INT8_KERNELS)[kernel]
        if place == "gpu" and method == "hopper" and torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("needs a Hopper GPU")

        def forced(problem, hopper, deterministic, int8):
            if method == "decode" and problem.routes <= DECODE_ROUTES and not problem.padded:
                return shape[0]
            if method in ("decode", "stream"):
                return stream_schedule(problem)
            return replace(tiled_schedule(problem, method, *shape), reused_bytes=REUSED_BYTES)

        monkeypatch.setattr(cuda, "choose_schedule", forced)

    load = cuda._load if place == "gpu" else request.getfixturevalue("load_emulated")
    monkeypatch.setattr(cuda, "_loaded", {})
    monkeypatch.setattr(cuda, "_expected", set(USUAL))
    monkeypatch.setattr(
        cuda, "_load", lambda at, encodings, int8: load(at, encodings, int8 or encodings == USUAL)
    )
    device = (
        torch.device("cuda", torch.cuda.current_device()) if place == "gpu" else torch.device("cpu")
    )
    return Path(device, kernel in INT8_KERNELS)


def _on_both(*kernels):
    on_gpu = [pytest.param(f"gpu-{kernel}", marks=pytest.mark.gpu) for kernel in kernels]
    return [*(f"emulated-{kernel}" for kernel in kernels), *on_gpu]


@pytest.fixture(params=_on_both(*KERNELS))
def path(request, monkeypatch):
    return _make_path(request.param, request, monkeypatch)


@pytest.fixture(params=_on_both(*INT8_KERNELS))
def int8_path(request, monkeypatch):
    return _make_path(request.param, request, monkeypatch)


@pytest.fixture(params=_on_both(*KERNELS, *INT8_KERNELS))
def any_path(request, monkeypatch):
    return _make_path(request.param, request, monkeypatch)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def scheduled_path(request, monkeypatch):
    """The kernels, chosen by the product's own rule."""
    return _make_path(request.param, request, monkeypatch)


@pytest.fixture(params=_on_both(*METHODS))
def method(request, monkeypatch):
    """Each of the linear layers' kernels."""
    return linear_path(request.param, request, monkeypatch)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def scheduled_method(request, monkeypatch):
    return linear_path(request.param, request, monkeypatch)
