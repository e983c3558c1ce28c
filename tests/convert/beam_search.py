"""A small trellis encoder for the CPU, called as exllamav3's `quantize_exl3_batch` is.

It makes real EXL3 matrices, a little worse than exllamav3's, and ignores the Hessians' content.
"""

import functools

import torch

from sglang_laguna.formats.codebooks import MCG
from sglang_laguna.formats.exl3 import rotate

BEAM = 16
CODEBOOK_DEVIATION = 1.244


def quantize_batch(weights, hessians, arguments):
    results = []
    for weight, hessian, argument in zip(weights, hessians, arguments, strict=True):
        assert weight.dtype == torch.float32 and argument["mcg"]
        assert hessian["H"].shape == (len(weight), len(weight))
        argument["q_fallback"] = not hessian["H"].isfinite().all()
        key = weight.numpy().tobytes(), weight.shape, argument["K"], argument["seed"]
        results.append((0.0, _quantize(*key)))
        # exllamav3 overwrites both.
        weight.fill_(torch.nan)
        hessian["H"].fill_(torch.nan)
    return results


@functools.cache
def _quantize(data, shape, bits, seed):
    weight = torch.frombuffer(bytearray(data), dtype=torch.float32).view(shape)
    rng = torch.Generator().manual_seed(seed)
    suh, svh = (torch.randn(size, generator=rng).sign() for size in shape)
    svh *= weight.square().mean(0).sqrt() / CODEBOOK_DEVIATION
    inner = rotate(rotate(weight / svh).nan_to_num().mT * suh).mT
    position = torch.arange(256)
    t0, t1, t2, t3, t4 = (position >> bit & 1 for bit in range(5))
    row, column = 8 * t1 + 4 * t4 + 2 * t3 + t0, 8 * t2 + (position >> 5)
    tiles = inner.unflatten(1, (-1, 16)).unflatten(0, (-1, 16)).transpose(1, 2)[..., row, column]
    trellis = pack(search(tiles.flatten(0, 1), bits), bits).unflatten(0, tiles.shape[:2])
    return {"trellis": trellis, "suh": suh.half(), "svh": svh.half()}


@functools.cache
def codebook():
    words = ((torch.arange(1 << 16) * MCG.multiplier) & 0x8FFF8FFF) ^ 0x3B603B60
    return words.int().view(torch.float16).view(-1, 2).sum(1).float()


def search(tiles, bits):
    """The states of each ring. It starts from zero bits, so it must end with them too."""
    branches = torch.arange(1 << bits)
    cost, state = torch.zeros(len(tiles), 1), torch.zeros(len(tiles), 1, dtype=torch.int64)
    history = []
    for step in range(256):
        forced = min(max(16 - bits - (255 - step) * bits, 0), bits)
        choices = branches[:: 1 << forced]
        states = ((state[..., None] << bits | choices) & 0xFFFF).flatten(1)
        errors = (codebook().take(states) - tiles[:, step, None]).square()
        costs = cost.repeat_interleave(len(choices), 1) + errors
        cost, kept = costs.topk(min(BEAM, costs.shape[1]), largest=False, sorted=False)
        state = states.gather(1, kept)
        history.append((state, kept // len(choices)))
    path, best = [], cost.argmin(1, keepdim=True)
    for state, parent in reversed(history):
        path.append(state.gather(1, best))
        best = parent.gather(1, best)
    return torch.cat(path[::-1], 1)


def pack(states, bits):
    ring = (states[..., None] >> torch.arange(bits - 1, -1, -1) & 1).flatten(-2)
    words = (ring.unflatten(-1, (-1, 32)) << torch.arange(31, -1, -1)).sum(-1)
    return words.int().view(torch.int16)
