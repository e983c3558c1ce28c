"""What stands between an expert's gate and up, and its down."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch.nn import functional

Function = Literal["silu", "gelu", "gelu_tanh", "relu2"]
FUNCTIONS: dict[Function, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda values: values.relu().square(),
}


@dataclass(frozen=True)
class Activation:
    """`function(gate) * (up + offset)`, or `function(up)` for an expert without a gate.

    The other fields are for gated SiLU.
    """

    function: Function = "silu"
    # Clamps gate to at most this, and up to within it.
    limit: float | None = None
    # The limit applies to the SiLU of gate instead.
    limits_result: bool = False
    # SiLU becomes `gate * sigmoid(sharpness * gate)`.
    sharpness: float = 1.0
    offset: float = 0.0

    def __call__(self, *projected: torch.Tensor) -> torch.Tensor:
        """Given the results of gate and up, or of up alone."""
        function = FUNCTIONS[self.function]
        if len(projected) == 1:
            return function(*projected)
        gate, up = projected
        if self.limit is not None:
            up = up.clamp(-self.limit, self.limit)
            gate = gate if self.limits_result else gate.clamp(max=self.limit)
        sharp = self.sharpness
        gate = function(gate) if sharp == 1 else function(gate * sharp) / sharp
        if self.limits_result:
            gate = gate.clamp(max=self.limit)
        return gate * (up + self.offset if self.offset else up)

    @property
    def gate_limit(self) -> float:
        """The gate from which the result stops growing. SiLU rises wherever it is positive."""
        if self.limit is None:
            return math.inf
        if not self.limits_result:
            return self.limit
        low, high = self.limit, 2 * self.limit
        while low < (middle := (low + high) / 2) < high:
            reached = middle / (1 + math.exp(-self.sharpness * middle)) >= self.limit
            low, high = (low, middle) if reached else (middle, high)
        return high


SWIGLU = Activation()
