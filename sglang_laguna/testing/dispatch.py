"""What an all-to-all dispatcher hands to a rank, in plain torch."""

from __future__ import annotations

from dataclasses import dataclass

import torch

# FP8 has a scale for each 128 channels: a float, or on Blackwell a power of two in one byte.
WIRES = ("bf16", "fp8", "ue8m0")
_GROUP, _LARGEST, _EXPONENT_BIAS = 128, 448, 127


def lossless_rows(rows: int, hidden: int, rng: torch.Generator) -> torch.Tensor:
    """bf16 rows of about unit size that every wire carries exactly. Their groups' scales differ."""
    shape = (rows, hidden // _GROUP, _GROUP)
    values = _GROUP * torch.randn(shape, generator=rng, device=rng.device)
    values[..., 0] = _LARGEST
    values = values.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).float()
    shifts = torch.randint(6, 9, (*shape[:2], 1), generator=rng, device=rng.device)
    return (values / (1 << shifts)).flatten(1).bfloat16()


def to_wire(x: torch.Tensor, wire: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The values and the scales."""
    if wire == "bf16":
        return x, None
    groups = x.float().unflatten(-1, (-1, _GROUP))
    scales = groups.abs().amax(-1).clamp(min=1e-4).double().div(_LARGEST).float()
    if wire == "ue8m0":
        fractions, exponents = scales.frexp()
        exponents -= (fractions == 0.5).int()
        scales = (1 << 30 + exponents.long()).float() / (1 << 30)
    values = (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    if wire == "fp8":
        return values, scales
    codes = torch.nn.functional.pad(exponents + _EXPONENT_BIAS, (0, -exponents.shape[-1] % 4))
    return values, codes.to(torch.uint8).view(torch.int32)


@dataclass(frozen=True)
class ByExpert:
    """The low-latency format. Each live row's route is a `token` and its `choice`."""

    values: torch.Tensor
    scales: torch.Tensor | None
    masked_m: torch.Tensor
    token: torch.Tensor
    choice: torch.Tensor
    live: torch.Tensor  # bool [experts, capacity]

    @classmethod
    def of(
        cls, x: torch.Tensor, ids: torch.Tensor, experts: int, capacity: int, wire: str
    ) -> ByExpert:
        """`ids` are local, and any outside `range(experts)` are other ranks'."""
        chosen = ids == torch.arange(experts, device=ids.device)[:, None, None]
        _, token, choice = chosen.nonzero(as_tuple=True)
        masked_m = chosen.sum((1, 2), dtype=torch.int32)
        live = torch.arange(capacity, device=ids.device) < masked_m[:, None]

        def spread(rows: torch.Tensor) -> torch.Tensor:
            # All ones is NaN in every type that a wire has.
            raw = rows.view(torch.uint8)
            padded = raw.new_full((experts, capacity, raw.shape[1]), 0xFF)
            padded[live] = raw[token]
            return padded.view(rows.dtype)

        values, scales = to_wire(x, wire)
        if scales is not None:
            scales = spread(scales).mT.contiguous().mT  # DeepEP's are column-major
        return cls(spread(values), scales, masked_m, token, choice, live)

    def combine(self, out: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Each token's weighted sum of its rows of `out`, in fp32."""
        terms = out[self.live].float() * weights[self.token, self.choice, None]
        return terms.new_zeros(len(weights), out.shape[-1]).index_add_(0, self.token, terms)
