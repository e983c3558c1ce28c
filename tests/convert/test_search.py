import platform

import pytest
import torch

from benchmarks.encoder.search import distortion, exact_search, gaussian_tiles
from sglang_laguna.convert.quantizers import search
from sglang_laguna.convert.quantizers.cpu_search import cpu_search
from sglang_laguna.convert.quantizers.distortion import distortion as usual_distortion
from sglang_laguna.convert.quantizers.trellis import pack_states, ring_cells
from sglang_laguna.formats.codebooks import MCG, MUL1, PAIR
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import decode_inner

RATES = [Trellis(bits, MUL1) for bits in range(1, 9)]
HALVES = [Trellis(bits, MUL1) for bits in (1.5, 2.5, 3.5)]
PAIRS = [Trellis(bits, PAIR) for bits in PAIR.rates]
SELDOM = [pytest.param(it, marks=pytest.mark.thorough) for it in PAIRS[::2]]


def decoded(states, encoding):
    """Through the packed bits, which is all that a reader has."""
    codes = pack_states(states, encoding.step_bits)[:, None, None]
    return decode_inner(codes, encoding.codebook).flatten(1)[:, ring_cells(states.device)]


@pytest.mark.parametrize(
    "encoding", [*RATES, *HALVES, *PAIRS[1::2], *SELDOM, Trellis(3, MCG)], ids=str
)
def test_the_search_is_within_2_percent_of_an_exact_one(encoding):
    tiles = gaussian_tiles(24, encoding)
    states = cpu_search(tiles, encoding)
    assert torch.equal(decoded(states, encoding), encoding.codebook.values()[states].flatten(1))
    found = distortion(tiles, states, encoding)
    assert found < 1.02 * distortion(tiles, exact_search(tiles, encoding), encoding)
    assert found == pytest.approx(usual_distortion(encoding), rel=0.06)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compares x86's forms")
@pytest.mark.parametrize("encoding", [RATES[0], HALVES[2], RATES[5], SELDOM[2]], ids=str)
def test_every_form_and_thread_count_gives_the_same_states(encoding, monkeypatch):
    tiles = gaussian_tiles(6, encoding)
    expected = cpu_search(tiles, encoding)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    avx2 = ["haswell"] if torch.cpu.get_capabilities()["avx2"] else []
    for machine in ("native", *avx2, "x86-64"):
        assert torch.equal(cpu_search(tiles, encoding, machine), expected)


@pytest.mark.parametrize(
    "encoding", [*RATES[:2], *RATES[4:6], RATES[7], HALVES[1], *PAIRS[1::2]], ids=str
)
@pytest.mark.parametrize("outlier", [4.0, -30.0, 1e30, torch.inf, torch.nan])
def test_an_outlier_does_not_derail_its_tile(encoding, outlier):
    tiles = gaussian_tiles(4, encoding)
    tiles[range(4), (0, 100, 252, 255)] = outlier
    states = cpu_search(tiles, encoding)
    values = encoding.codebook.values()[states].flatten(1)
    assert torch.equal(decoded(states, encoding), values)
    errors = (values - tiles).square().nan_to_num(torch.inf).sort().values[:, :-8]
    assert errors.mean() < 1.5 * usual_distortion(encoding)


def test_a_path_that_reached_an_outlier_is_kept_through_a_costly_next_step():
    tile = gaussian_tiles(400, RATES[4])[316:317]
    assert tile.max() > MUL1.values().max()
    found, exact = (f(tile, RATES[4]) for f in (cpu_search, exact_search))
    assert distortion(tile, found, RATES[4]) < 1.5 * distortion(tile, exact, RATES[4])


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", [*RATES, *HALVES, *PAIRS, Trellis(3, MCG)], ids=str)
def test_the_two_back_ends_agree_within_2_percent(encoding):
    tiles = gaussian_tiles(400, encoding)
    states = search.load_search(torch.device("cuda"))(tiles.cuda(), encoding)
    values = encoding.codebook.values("cuda")[states].flatten(1)
    assert torch.equal(decoded(states, encoding), values)
    ours = distortion(tiles, cpu_search(tiles, encoding), encoding)
    assert ours == pytest.approx(distortion(tiles, states, encoding), rel=0.02)
