"""The kernels' decoders, compiled for the host, against tiles that exllamav3 1.6.5 decoded."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.ops import jit
from sglang_laguna.ops.packing import pack_matrix
from sglang_laguna.ops.quant_info import CODEC_NUMBERS
from tests.ops.cases import TRELLISES
from tests.ops.emulator.build import HERE, build_for_host

GOLDEN = load_file(Path(__file__).parents[1] / "golden/tiles.safetensors")
FP16, ADDENDS, INT8 = range(3)


@pytest.fixture(scope="module")
def decoders(emulator_folder):
    target = jit.Target(jit.HOPPER, frozenset(TRELLISES))
    return build_for_host(target, emulator_folder, [HERE / "decoders.cc"])


@pytest.mark.parametrize("encoding", TRELLISES, ids=str)
def test_every_decoder_gives_the_golden_tiles(decoders, encoding):
    name, slope = f"{encoding.codebook.name}/{encoding.bits:g}", encoding.codebook.slope
    # A step is four tiles deep, and the file has two.
    trellis, inner = (torch.cat([t, t.flip(1)]) for t in (GOLDEN[f"{name}/trellis"], by_tile(name)))
    expected = inner.transpose(1, 2).reshape(64, 128)
    packed, _ = pack_matrix(Exl3Matrix(trellis[None, None], None, None, encoding.codebook))

    def decode(form):
        weights = torch.full((64, 128), torch.nan)
        decoders.decode_block(CODEC_NUMBERS[encoding], form, packed.flatten(), weights)
        return weights

    if slope is None:
        assert torch.equal(decode(FP16).half(), expected)
        assert torch.equal(decode(ADDENDS).half(), expected)
        return
    # The kernels keep mul1's exact line, which exllamav3 rounds to fp16. Its steps are 7e-3 apart.
    for form in (FP16, ADDENDS):
        torch.testing.assert_close(decode(form) * slope, expected.float(), rtol=2**-11, atol=1e-6)
    assert (decode(INT8) * 4 - expected.float() / slope).abs().max() < 2


def by_tile(name):
    return GOLDEN[f"{name}/inner"].view(2, 16, 8, 16).transpose(1, 2)
