"""Random tables in the row format."""

import torch

from sglang_laguna.formats.rows import GROUP, NgramRows, TokenRows, ring_words


def random_rings(rows, rings, values, bits, scale):
    rng = torch.Generator().manual_seed(bits)
    shape = rows, rings, int(ring_words(values, bits))
    codes = torch.randint(-(1 << 15), 1 << 15, shape, generator=rng, dtype=torch.int16)
    scales = scale * (0.5 + torch.rand(rows, rings, generator=rng))
    codes[..., 0] = scales.half().view(torch.int16)
    return codes.flatten(1), rng


def token_table(rows, width, bits, scale=1.0):
    rings = -(-width // GROUP)
    codes, rng = random_rings(rows, rings, GROUP, bits, scale)
    signs = torch.randint(2, (rings, GROUP), generator=rng) * 2 - 1
    return TokenRows(bits, width, signs.half()), codes


def ngram_table(rows, width, bits, starts, scale=1.0):
    codes, rng = random_rings(rows, 1, width, bits, scale)
    bias = scale * torch.randn(len(starts), width, generator=rng)
    return NgramRows(bits, bias.half(), torch.as_tensor(starts)), codes


def decoded(code, codes):
    return code.decode(codes, torch.arange(len(codes)))
