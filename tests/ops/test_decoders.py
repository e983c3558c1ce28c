"""The kernels' decoders, compiled for the host, against tiles that exllamav3 1.6.5 decoded.

Pairs, which it lacks, are held against the format's specification.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.formats.codebooks import MUL1, PAIR
from sglang_laguna.formats.exl3 import Exl3Matrix, decode_inner
from sglang_laguna.ops import jit
from sglang_laguna.ops.int8_reference import in_int8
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
    trellis, expected = golden_step(encoding)
    packed, multiplier = pack_matrix(Exl3Matrix(trellis[None, None], None, None, encoding.codebook))

    def decode(form):
        weights = torch.full((64, 128), torch.nan)
        decoders.decode_block(CODEC_NUMBERS[encoding], form, packed.flatten(), weights)
        return weights * multiplier

    for form in (FP16, ADDENDS):
        if encoding.codebook == MUL1:
            # The kernels keep its exact line, which exllamav3 rounds to fp16. Steps are 7e-3 apart.
            torch.testing.assert_close(decode(form), expected.float(), rtol=2**-11, atol=1e-6)
        else:
            assert torch.equal(decode(form).half(), expected)
    if encoding.codebook.slope:
        step = multiplier / 32
        assert (decode(INT8) - expected).abs().max() < step / 2
        modelled = decode_inner(trellis, in_int8(encoding.codebook))
        torch.testing.assert_close(decode(INT8), modelled * step)


def golden_step(encoding):
    """A step is four tiles deep, and the file has two."""
    codebook = MUL1 if encoding.codebook == PAIR else encoding.codebook
    name = f"{codebook.name}/{encoding.bits:g}"
    trellis, inner = (torch.cat([t, t.flip(1)]) for t in (GOLDEN[f"{name}/trellis"], by_tile(name)))
    if encoding.codebook == PAIR:
        return trellis, decode_inner(trellis, PAIR)
    return trellis, inner.transpose(1, 2).reshape(64, 128)


def by_tile(name):
    return GOLDEN[f"{name}/inner"].view(2, 16, 8, 16).transpose(1, 2)
