"""The GPU's trellis search, on the host's emulator and on a GPU."""

from dataclasses import replace

import pytest
import torch

from benchmarks.encoder.search import distortion, exact_search, gaussian_tiles
from sglang_laguna.convert.quantizers import gpu_search as module
from sglang_laguna.convert.quantizers.gpu_search import gpu_search
from sglang_laguna.formats.codebooks import MCG, MUL1, PAIR, STATE_BITS
from sglang_laguna.formats.encodings import ENCODINGS, Trellis
from sglang_laguna.ops import jit
from tests.ops.emulator.build import build_for_host

EVERY = [Trellis(bits, codebook) for codebook in (MUL1, MCG, PAIR) for bits in codebook.rates]
# Between them, these take every branch of the kernel.
USUAL = [ENCODINGS[name] for name in ("K1-mul1", "K2.5-mul1", "K3-mcg", "K8-mul1", "K3-pair")]


def places(emulated, on_gpu):
    def case(place, encoding, *marks):
        return pytest.param(place, encoding, id=f"{place}-{encoding}", marks=marks)

    return pytest.mark.parametrize(
        ("device", "encoding"),
        [
            *(case("cpu", it, *[pytest.mark.thorough] * (it not in USUAL)) for it in emulated),
            *(case("cuda", it, pytest.mark.gpu) for it in on_gpu),
        ],
        indirect=["device"],
    )


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    target = jit.lone_target(jit.HOPPER, "search")
    folder = tmp_path_factory.mktemp("emulator")
    return build_for_host(target, folder, tuning=("-O1", "-march=native"))


@pytest.fixture
def device(request, monkeypatch):
    if request.param == "cpu":
        kernels = request.getfixturevalue("emulated")
        monkeypatch.setattr(module, "lone_library", lambda device, folder: kernels)
        monkeypatch.setattr(module, "resident_tiles", lambda device: 2)
    return torch.device(request.param)


def tiles_for(count, encoding, device):
    """As the nearest whole rate likes them."""
    return gaussian_tiles(count, replace(encoding, bits=round(encoding.bits))).to(device)


def assert_rings(states, encoding):
    """Each state begins with the end of the one before it, so its new bits alone decode to it."""
    ends = (torch.arange(states.shape[1] + 1) * encoding.step_bits).int()
    new = ends.diff().to(states.device)
    assert torch.equal(states >> new, states.roll(1, 1) % (1 << STATE_BITS - new))


@places(EVERY, EVERY)
def test_the_search_is_within_2_percent_of_an_exact_one(device, encoding):
    tiles = tiles_for(3 if device.type == "cpu" else 400, encoding, device)
    states = gpu_search(tiles, encoding)
    assert_rings(states, encoding)
    exact = distortion(tiles, exact_search(tiles, encoding), encoding)
    assert distortion(tiles, states, encoding) < 1.02 * exact


@places(USUAL[3:], EVERY)
def test_outliers_do_not_derail_their_tile(device, encoding):
    tiles = tiles_for(1 if device.type == "cpu" else 20, encoding, device)
    usual = distortion(tiles, gpu_search(tiles, encoding), encoding) * tiles.square().mean()
    outliers = {0: 1e30, 60: 4.0, 120: torch.nan, 180: -30.0, 252: -torch.inf}
    tiles[:, list(outliers)] = torch.tensor(list(outliers.values()), device=device)
    states = gpu_search(tiles, encoding)
    assert_rings(states, encoding)
    errors = (encoding.codebook.values(device)[states].flatten(1) - tiles).square()
    assert errors.nan_to_num(torch.inf).sort().values[:, :-24].mean() < usual


@places(USUAL[2:3], USUAL)
def test_a_tile_that_the_code_holds_is_found_exactly_whatever_its_neighbours(device, encoding):
    tiles = tiles_for(3 if device.type == "cpu" else 1000, encoding, device)
    states = gpu_search(tiles, encoding)
    assert torch.equal(gpu_search(tiles[-1:], encoding), states[-1:])
    coded = encoding.codebook.values(device)[states[:1]].flatten(1)
    assert distortion(coded.float(), gpu_search(coded, encoding), encoding) == 0
    assert gpu_search(tiles[:0], encoding).shape == (0, states.shape[1])


@places(USUAL[:1], USUAL[:1])
def test_a_rate_without_a_kernel_is_refused(device, encoding):
    with pytest.raises(ValueError, match=r"no kernel for 4\.5 bits"):
        gpu_search(tiles_for(1, encoding, device), Trellis(4.5, MUL1))
