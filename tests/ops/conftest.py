"""Runs a test on every path: the reference, and each kernel on the host's emulator and on a GPU."""

from dataclasses import dataclass
from functools import cache

import pytest
import torch

from sglang_laguna.ops import cuda, jit
from sglang_laguna.ops.layer import pack_layer, prepare_layer
from sglang_laguna.ops.moe import cast_output, fused_moe
from sglang_laguna.ops.options import PLAIN
from sglang_laguna.ops.reference import reference_moe
from sglang_laguna.ops.schedule import Method, stream_schedule, tiled_schedule
from tests.ops.cases import assert_close
from tests.ops.emulator.build import build_for_host

# A batch's size would choose among these. Forcing each lets small batches reach all of them.
KERNELS = {
    "stream8": (Method.STREAM, 8),
    "stream16": (Method.STREAM, 16),
    "tiled64": (Method.TILED, 64),
    "tiled192": (Method.TILED, 192),
    "hopper64": (Method.HOPPER, 64),
    "hopper192": (Method.HOPPER, 192),
}
# Small enough to cut a test's batch into several chunks and windows.
REUSED_BYTES = 200_000


@dataclass
class Path:
    device: torch.device
    uses_kernels: bool

    def prepare(self, weights):
        return (pack_layer if self.uses_kernels else prepare_layer)(weights, self.device)

    def run(self, weights, batch, options=PLAIN, workspace=None):
        batch = [tensor.to(self.device) for tensor in batch]
        return fused_moe(*batch, self.prepare(weights), workspace, options)

    def check(self, weights, batch, options=PLAIN, workspace=None):
        out = cast_output(self.run(weights, batch, options, workspace), batch[0].dtype)
        assert_close(out, reference_moe(*batch, weights, options, torch.float64))
        return out.cpu()


@pytest.fixture(scope="session")
def load_emulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulator")

    @cache
    def load(device, dtype, bits):
        target = jit.Target(jit.HOPPER, bits, dtype == torch.bfloat16)
        module = build_for_host(target, folder)
        return cuda.Kernels(module, multiprocessors=2, has_hopper=True)

    return load


def _make_path(name, request, monkeypatch):
    if name == "reference":
        return Path(torch.device("cpu"), uses_kernels=False)
    place, _, kernel = name.partition("-")
    if kernel:
        method, rows = KERNELS[kernel]
        if (
            place == "gpu"
            and method is Method.HOPPER
            and torch.cuda.get_device_capability()[0] != 9
        ):
            pytest.skip("needs a Hopper GPU")

        def forced(problem, hopper, deterministic):
            if method is Method.STREAM:
                return stream_schedule(problem, rows)
            return tiled_schedule(problem, method, rows, REUSED_BYTES)

        monkeypatch.setattr(cuda, "choose_schedule", forced)
    if place == "gpu":
        return Path(torch.device("cuda", torch.cuda.current_device()), uses_kernels=True)
    monkeypatch.setattr(cuda, "_loaded", {})
    monkeypatch.setattr(cuda, "_load", request.getfixturevalue("load_emulated"))
    return Path(torch.device("cpu"), uses_kernels=True)


def _on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


@pytest.fixture(
    params=[
        "reference",
        *(f"emulated-{kernel}" for kernel in KERNELS),
        *(_on_gpu(f"gpu-{kernel}") for kernel in KERNELS),
    ]
)
def path(request, monkeypatch):
    return _make_path(request.param, request, monkeypatch)


@pytest.fixture(params=["emulated", _on_gpu("gpu")])
def scheduled_path(request, monkeypatch):
    """The kernels, chosen by the product's own rule."""
    return _make_path(request.param, request, monkeypatch)
