"""The reference against outputs of exllamav3 1.6.5's own kernels."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.formats.codebooks import EXL3_CODEBOOKS
from sglang_laguna.formats.exl3 import Exl3Matrix, decode_inner, rotate
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.ops.reference import reference_moe

GOLDEN = Path(__file__).parents[1] / "golden"


def relative_error(out, expected):
    return (out.double() - expected.double()).norm() / expected.double().norm()


def test_every_codebook_and_rate_decodes_to_the_bit():
    golden = load_file(GOLDEN / "tiles.safetensors")
    pairs = {f"{book.name}/{rate:g}": book for book in EXL3_CODEBOOKS for rate in book.rates}
    assert len(pairs) == 27 and set(pairs) == {name.rsplit("/", 1)[0] for name in golden}
    for pair, codebook in pairs.items():
        inner = decode_inner(golden[f"{pair}/trellis"], codebook)
        assert torch.equal(inner.view(torch.int16), golden[f"{pair}/inner"].view(torch.int16)), pair


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_linear_map(bits):
    golden = load_file(GOLDEN / f"linear_k{bits}_mcg.safetensors")
    matrix = Exl3Matrix(golden["trellis"], golden["suh"], golden["svh"])
    assert matrix.bits == bits
    inner = decode_inner(matrix.trellis)
    assert torch.equal(inner.view(torch.int16), golden["inner"].view(torch.int16))
    x = golden["x"].float()
    assert relative_error(rotate(x * matrix.suh), golden["x_had"]) < 2e-3
    assert relative_error(matrix.dequantize().mT, golden["weight"]) < 2e-3
    assert relative_error(x @ matrix.dequantize().mT, golden["y"]) < 2e-3


@pytest.mark.parametrize(("name", "slices"), [("moe_k3", 1), ("moe_k2_two_slices", 2)])
def test_a_layer(name, slices):
    golden = load_file(GOLDEN / f"{name}.safetensors")

    def stacked(projection, part):
        ranks = [golden[f"{projection}_proj.rank{rank}.{part}"] for rank in range(slices)]
        return torch.stack(ranks, dim=1)

    gate, up, down = (
        Exl3Matrix(*(stacked(projection, part) for part in ("trellis", "suh", "svh")))
        for projection in ("gate", "up", "down")
    )
    tail = Experts((0, 1, 2, 3), gate, up, down)
    weights = LayerWeights(4, gate.suh.shape[-1], slices * gate.svh.shape[-1], tail=(tail,))
    out = reference_moe(golden["x"], golden["topk_weights"], golden["topk_ids"], weights)
    assert relative_error(out, golden["out"]) < 2e-3
