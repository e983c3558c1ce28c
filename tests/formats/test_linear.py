"""Cutting and fusing linear layers, against the same on their dense weights."""

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import ENCODINGS
from sglang_laguna.formats.linear import join_inputs, join_outputs, plain_linear, trellis_linear
from sglang_laguna.formats.synthetic import random_exl3

RNG = torch.Generator().manual_seed(0)
MATRIX = random_exl3((), 384, 512, ENCODINGS["K3-mul1"], RNG)
DENSE = MATRIX.dequantize()[:500, :300]
LINEAR = trellis_linear(MATRIX, 500, 300)
PLAIN = torch.randn(500, 300, generator=RNG)


@pytest.mark.parametrize("outputs", [range(500), range(128, 256), range(100, 131), range(499, 500)])
@pytest.mark.parametrize("inputs", [range(300), range(64, 192), range(257, 300)])
def test_any_cut_is_exact_and_keeps_only_the_runs_that_it_touches(outputs, inputs):
    cut = LINEAR.cut(outputs, inputs)
    torch.testing.assert_close(cut.dequantize(), DENSE[outputs][:, inputs])
    runs = [len({channel // 128 for channel in side}) for side in (inputs, outputs)]
    assert cut.parts[0].matrix.trellis.shape[:2] == (8 * runs[0], 8 * runs[1])


def test_a_cut_of_a_fused_module_crosses_its_parts_and_pads_past_its_end():
    cut = join_outputs([plain_linear(PLAIN), LINEAR]).cut(range(450, 1010)).cut(range(10, 560))
    expected = torch.cat([PLAIN[460:], DENSE, torch.zeros(10, 300)])
    torch.testing.assert_close(cut.dequantize(), expected)


def test_slices_of_the_inputs_lie_side_by_side():
    cut = join_inputs([LINEAR, plain_linear(PLAIN)]).cut(inputs=range(200, 350))
    torch.testing.assert_close(cut.dequantize(), torch.cat([DENSE[:, 200:], PLAIN[:, :50]], 1))


def test_matrices_of_other_sizes_do_not_fuse():
    with pytest.raises(LagunaError, match=r"\[128, 300\] inputs"):
        join_outputs([LINEAR, LINEAR.cut(inputs=range(128))])
