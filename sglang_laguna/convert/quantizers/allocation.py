"""Sharing out a budget of bits so that the summed loss is least."""

from __future__ import annotations

import torch

_BISECTIONS = 100
_PRICE_RANGE = (-200.0, 10.0)  # natural logarithms; the largest loss is scaled to one


def allocate(sizes: torch.Tensor, losses: torch.Tensor, budget: float) -> torch.Tensor:
    """One option for each item, from float64 `[items, options]`. An infinite size rules one out.

    The smallest options must fit. Of what is left over, no better option of any item would.
    """
    # Equal items would all change at one price, and leave the whole step to the slow loop below.
    ties = 1 + 1e-6 * torch.linspace(0, 1, len(sizes), dtype=torch.float64)[:, None]
    losses = losses * ties / losses.max().clamp(min=1e-300)

    def at_price(log_price: float) -> torch.Tensor:
        return (losses + torch.tensor(log_price).double().exp() * sizes).argmin(1, keepdim=True)

    cheap, dear = _PRICE_RANGE
    for _ in range(_BISECTIONS):
        middle = (cheap + dear) / 2
        fits = sizes.gather(1, at_price(middle)).sum() <= budget
        cheap, dear = (cheap, middle) if fits else (middle, dear)
    chosen = at_price(dear)
    while True:
        extra, saved = sizes - sizes.gather(1, chosen), losses.gather(1, chosen) - losses
        possible = (extra <= budget - sizes.gather(1, chosen).sum()) & (saved > 0)
        if not possible.any():
            return chosen[:, 0]
        best = torch.where(possible, saved / extra.clamp(min=1e-9), -1).argmax()
        item, option = divmod(int(best), sizes.shape[1])
        chosen[item] = option
