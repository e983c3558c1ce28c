"""What a runner may ask of a layer beyond the weighted sum of its experts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MoeOptions:
    # Clamps gate to at most this, and up to within it, before the activation.
    swiglu_limit: float | None = None
    # Multiplies the result.
    routed_scale: float = 1.0
    # The router's weight scales the expert's input instead of its output.
    weight_on_input: bool = False
    # The result is `[rows, top_k, hidden]`: each route's term, not their sum.
    no_combine: bool = False
    # A row's bits depend on nothing else in the batch.
    deterministic: bool = False


PLAIN = MoeOptions()
