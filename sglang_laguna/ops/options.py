"""What a runner may ask of a layer beyond the weighted sum of its experts."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MoeOptions:
    # Clamps gate to at most this, and up to within it, before the activation.
    swiglu_limit: float | None = None
    # The activation is `gate * sigmoid(gate_sharpness * gate) * (up + up_offset)`.
    gate_sharpness: float = 1.0
    up_offset: float = 0.0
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

    @classmethod
    def for_activation(cls, limit: float | None, sharpness: float, offset: float) -> "MoeOptions":
        return cls(swiglu_limit=limit, gate_sharpness=sharpness, up_offset=offset)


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
