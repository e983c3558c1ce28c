"""The pair codebook against its description in docs/checkpoint.md, followed bit by bit."""

import pytest
import torch

from sglang_laguna.formats.codebooks import PAIR
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import decode_inner
from sglang_laguna.formats.synthetic import random_exl3


def tile_by_the_manual(codes, bits):
    words = codes.numpy().view("<u4")
    ring = "".join(f"{word:032b}" for word in words)
    tile = torch.empty(16, 16)
    for step in range(128):
        end = len(ring) + round((step + 1) * 2 * bits)
        state = int((ring + ring)[end - 16 : end], 2)
        b0, b1, b2, b3 = (state * 0x49B410F5 % 2**32).to_bytes(4, "little")
        weights = 2 * b0 + 2 * b1 + 3 * b2 - 892.5, 2 * b0 - 2 * b1 + 3 * b3 - 382.5
        for t, weight in enumerate(weights, 2 * step):
            t0, t1, t2, t3, t4 = (t >> bit & 1 for bit in range(5))
            tile[8 * t1 + 4 * t4 + 2 * t3 + t0, 8 * t2 + (t >> 5)] = weight / 512
    return tile


@pytest.mark.parametrize("bits", PAIR.rates)
def test_tiles_decode_as_described(bits):
    matrix = random_exl3((2,), 128, 256, Trellis(bits, PAIR), torch.Generator().manual_seed(0))
    assert str(matrix.encoding) == f"K{bits:g}-pair"
    inner = decode_inner(matrix.trellis, PAIR)
    expected = tile_by_the_manual(matrix.trellis[1, 3, 9], bits)
    assert torch.equal(inner[1, 48:64, 144:160].float(), expected)


def test_a_states_weights_are_centred_alike_and_uncorrelated():
    values = PAIR.values().double()
    assert (values.mean(0).abs() < 2e-3 * values.std()).all()
    assert torch.allclose(values.T.cov() / values.var(), torch.eye(2).double(), atol=5e-3)
