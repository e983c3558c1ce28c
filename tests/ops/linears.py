"""Linear layers, and the ways of running them, for the kernels' tests."""

from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch

from sglang_laguna.formats.encodings import ENCODINGS
from sglang_laguna.formats.linear import trellis_linear
from sglang_laguna.formats.synthetic import random_exl3
from sglang_laguna.ops import cuda, jit, linear_kernels
from sglang_laguna.ops.linear import pack_linear, packed_linear, prepare_linear
from sglang_laguna.ops.linear_schedule import LinearSchedule
from sglang_laguna.ops.reference import reference_linear
from tests.ops.cases import assert_close
from tests.ops.emulator.build import build_for_host

USUAL = frozenset(ENCODINGS[name] for name in ("K3-mcg", "K2.5-mul1", "K4-mul1", "K3-pair"))
# A batch's size would choose among these. Each is a method, and the most rows of a pass or a tile.
METHODS = {
    "few_rows_4": ("few_rows", 4),
    "few_rows_8": ("few_rows", 8),
    "few_rows_16": ("few_rows", 16),
    "tiled_short": ("tiled", 64),
    "tiled_tall": ("tiled", 128),
    "hopper_short": ("hopper", 56),
    "hopper_tall": ("hopper", 184),
    "expanded": ("expanded", 0),
}


def random_linear(inputs, outputs, name="K4-mul1", seed=0, bias=False, device="cpu"):
    """Sizes that are no multiples of 128 are padded, as exllamav3 pads them."""
    rng = torch.Generator(device).manual_seed(seed)
    matrix = random_exl3((), inputs + -inputs % 128, outputs + -outputs % 128, ENCODINGS[name], rng)
    linear = trellis_linear(matrix, outputs, inputs)
    return replace(
        linear, bias=torch.randn(outputs, generator=rng, device=device) if bias else None
    )


def random_rows(rows, weights, dtype=torch.bfloat16):
    return torch.randn(rows, weights.inputs, generator=torch.Generator().manual_seed(rows)).to(
        dtype
    )


@dataclass
class LinearPath:
    device: torch.device
    rows: int = 0  # of a full pass or tile

    def prepare(self, weights):
        return (prepare_linear if self.device.type == "cuda" else pack_linear)(weights, self.device)

    def check(self, weights, x, **options):
        x = x.to(self.device)
        out = packed_linear(x, self.prepare(weights), **options)
        assert out.dtype == options.get("dtype", x.dtype)
        assert_close(out, reference_linear(x, weights.to(self.device), torch.float64))
        return out.cpu()


@cache
def _load_emulated(folder, device, encodings):
    module = build_for_host(jit.Target(jit.HOPPER, encodings, linears=True), folder)
    card = cuda.Card(2, 228 << 10, is_hopper=True)
    return linear_kernels.LinearKernels(module, card, encodings, linear_kernels.Arrivals(device))


def linear_path(name, request, monkeypatch):
    place, _, kernel = name.partition("-")
    method, most = METHODS.get(kernel, (None, 0))
    if place == "gpu" and method == "hopper" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")

    def forced(shape, rows, *_):
        splits = {2: 2, 4: 3, 5: 5, 13: 13, 37: 3}.get(shape.input_blocks, 1)
        return LinearSchedule(method, min(rows, 2 * most), splits, most)

    if method:
        monkeypatch.setattr(linear_kernels, "choose_linear_schedule", forced)
    monkeypatch.setattr(linear_kernels, "_loaded", {})
    monkeypatch.setattr(linear_kernels, "_expected", set(USUAL))
    if place == "gpu":
        return LinearPath(torch.device("cuda", torch.cuda.current_device()), most)
    folder = request.getfixturevalue("emulator_folder")
    monkeypatch.setattr(linear_kernels, "_load", lambda *wanted: _load_emulated(folder, *wanted))
    return LinearPath(torch.device("cpu"), most)
