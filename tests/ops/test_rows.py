"""Lookups in packed tables: by the reference, on the host's emulator, and on a GPU."""

import pytest
import torch

from sglang_laguna.formats.rows import RATES
from sglang_laguna.ops import jit
from sglang_laguna.ops.rows import FOLDER, RowDecoder
from tests.ops.emulator.build import build_for_host
from tests.ops.tables import decoded, ngram_table, token_table

ROWS = 80
TABLES = {
    "token": lambda bits: token_table(ROWS, 600, bits),
    "ngram": lambda bits: ngram_table(ROWS, 160, bits, range(0, ROWS, 2)),
    "one word": lambda bits: ngram_table(ROWS, 16, bits, [0]),
}


@pytest.fixture(scope="session")
def emulated(emulator_folder):
    return build_for_host(jit.lone_target(jit.HOPPER, FOLDER), emulator_folder)


@pytest.fixture(params=["reference", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def decoder_for(request):
    def make(code):
        if request.param == "gpu":
            return RowDecoder(code, device := torch.device("cuda", 0)), device
        decoder = RowDecoder(code, device := torch.device("cpu"))
        if request.param == "emulated":
            decoder._kernels = request.getfixturevalue("emulated")
        return decoder, device

    return make


def spoiled(ids, code, dtype=torch.float32):
    return torch.full((*ids.shape, code.width), torch.nan, dtype=dtype, device=ids.device)


@pytest.mark.parametrize("kind", TABLES)
def test_every_rate_and_a_ranks_share(decoder_for, kind):
    ids = torch.tensor([[0, 9, 10, 11], [69, 70, 33, 33], [-1, 1 << 40, 64, 65]])
    held = (ids >= 10) & (ids < 70)
    for bits in RATES:
        code, codes = TABLES[kind](bits)
        decoder, device = decoder_for(code)
        given = ids.to(device)
        out = decoder.look_up(spoiled(given, code), codes[10:70].to(device), given, 10).cpu()
        torch.testing.assert_close(out[held], decoded(code, codes)[ids[held]])
        assert not out[~held].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_rows_from_strided_32_bit_ids_and_from_none(decoder_for, dtype):
    code, codes = TABLES["ngram"](3)
    decoder, device = decoder_for(code)
    ids = torch.arange(ROWS, dtype=torch.int32, device=device)[::7]
    out = decoder.look_up(spoiled(ids, code, dtype), codes.to(device), ids)
    assert torch.equal(out.cpu(), decoded(code, codes)[::7].to(dtype))
    assert not decoder.look_up(out[:0], codes.to(device), ids[:0]).numel()


def test_rows_that_were_fetched_ahead_keep_their_heads(decoder_for):
    code, codes = TABLES["ngram"](5)
    decoder, device = decoder_for(code)
    ids, places = torch.tensor([[77, 3, 50, 77], [1, 0, -1, 1]], device=device)
    out = decoder.decode_gathered(spoiled(ids, code), codes[[3, 77]].to(device), ids, places).cpu()
    assert torch.equal(out[[0, 1, 3]], decoded(code, codes)[[77, 3, 77]]) and not out[2].any()


def test_codes_of_another_rate_are_refused(emulated):
    code, codes = TABLES["token"](3)[0], TABLES["token"](4)[1]
    decoder, ids = RowDecoder(code, torch.device("cpu")), torch.tensor([0])
    decoder._kernels = emulated
    with pytest.raises(ValueError, match="codes"):
        decoder.look_up(spoiled(ids, code), codes, ids)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [torch.Tensor.cuda, torch.Tensor.pin_memory])
@pytest.mark.parametrize("kind", ["token", "ngram"])
def test_a_graph_looks_up_new_ids_on_the_card_or_in_host_memory(kind, place):
    code, codes = TABLES[kind](3)
    decoder, held = RowDecoder(code, torch.device("cuda", 0)), place(codes)
    ids = torch.zeros(5000, dtype=torch.int64, device="cuda")
    out, graph = spoiled(ids, code), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decoder.look_up(out, held, ids + 1)
    ids.random_(ROWS - 1)
    graph.replay()
    torch.testing.assert_close(out.cpu(), decoded(code, codes)[ids.cpu() + 1])
