"""The row format, against what exllamav3 1.7.4's own codec wrote and decoded."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sglang_laguna.formats.rows import RATES, NgramRows, TokenRows

GOLDEN = load_file(Path(__file__).parents[1] / "golden/rows.safetensors")


@pytest.mark.parametrize("bits", RATES)
def test_ngram_rows_to_the_bit(bits):
    code = NgramRows(bits, GOLDEN["bias"], starts=torch.tensor([0, 7]))
    rows = code.decode(GOLDEN[f"ngram.{bits}.codes"], ids=torch.tensor([6, 7]))
    assert torch.equal(rows, GOLDEN[f"ngram.{bits}.rows"])


@pytest.mark.parametrize("bits", RATES)
def test_token_rows(bits):
    code = TokenRows(bits, 300, GOLDEN["signs"])
    rows = code.decode(GOLDEN[f"token.{bits}.codes"], ids=torch.tensor([0]))
    torch.testing.assert_close(rows, GOLDEN[f"token.{bits}.rows"])
