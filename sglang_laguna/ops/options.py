"""What a runner may ask of a layer beyond the weighted sum of its experts."""

from dataclasses import dataclass

import torch

from sglang_laguna.formats.activation import SWIGLU, Activation


@dataclass(frozen=True)
class MoeOptions:
    activation: Activation = SWIGLU
    # Multiplies the result.
    routed_scale: float = 1.0
    # The router's weight scales the expert's input instead of its output.
    weight_on_input: bool = False
    # The result is `[rows, top_k, hidden]`: each route's term, not their sum.
    no_combine: bool = False
    # A row's bits depend on nothing else in the batch.
    deterministic: bool = False
    # mul1 experts may run in int8. The kernels do so for large batches, and the reference always.
    int8: bool = False
    # About one route in this many is for an expert of this rank. It only guides the schedule.
    ep_size: float = 1


PLAIN = MoeOptions()


@dataclass(frozen=True)
class Padding:
    """For a batch of one route a row, whose last rows are neither read nor written."""

    live_rows: torch.Tensor  # one int32, on the device
    expected_rows: int  # the host's guess at it, which only guides the schedule

    def after(self, rows: int) -> "Padding":
        if rows == 0:
            return self
        return Padding(self.live_rows - rows, max(1, self.expected_rows - rows))
