"""The quant method of a linear layer, or a head, that runs from its trellises."""

from __future__ import annotations

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.runtime_context import get_exec

from sglang_laguna.backend.compat import Original
from sglang_laguna.backend.symbolic import SymbolicWeight, whole
from sglang_laguna.ops.linear import PackedLinear, packed_linear

# SGLang's fast paths choose by the weight's type, and none takes this one.
_WEIGHT_DTYPE = torch.int16
# A traced graph can pass only tensors and numbers.
_by_handle: WeakValueDictionary[int, PackedWeight] = WeakValueDictionary()
_handles = count()


class PackedWeight:
    """It hangs on the module's `weight`, since a draft borrows only that of its target's head."""

    def __init__(self, linear: PackedLinear, dtype: torch.dtype) -> None:
        self.linear, self.dtype, self.outputs = linear, dtype, linear.outputs
        self.deterministic: bool = get_exec().deterministic.enable_deterministic_inference
        self.handle = next(_handles)
        _by_handle[self.handle] = self

    def times(self, x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return packed_linear(x, self.linear, deterministic=self.deterministic, dtype=dtype)


@torch.library.custom_op("laguna_hybrid::packed_linear", mutates_args=())
def _traceable(x: torch.Tensor, handle: int, outputs: int) -> torch.Tensor:
    return _by_handle[handle].times(x)


@_traceable.register_fake
def _(x: torch.Tensor, handle: int, outputs: int) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


def packed_weight(layer: Any) -> PackedWeight | None:
    return getattr(getattr(layer, "weight", None), "packed", None)


def packed_weights(model: torch.nn.Module) -> list[PackedWeight]:
    """Each once, though a LoRA wrapper shares its layer's."""
    return list(dict.fromkeys(filter(None, map(packed_weight, model.modules()))))


class PackedLinearMethod(LinearMethodBase):
    """The weight is symbolic while SGLang loads it, and has no width afterwards."""

    symbolic: SymbolicWeight
    dtype: torch.dtype

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        area = whole((sum(output_partition_sizes), input_size_per_partition))
        weight = SymbolicWeight(self.prefix, area, [], _WEIGHT_DTYPE, torch.empty(0).device, True)
        parameter: Any = torch.nn.Parameter(weight, requires_grad=False)
        vars(parameter).update(input_dim=1, output_dim=0, **attributes)
        layer.register_parameter("weight", parameter)
        self.symbolic, self.dtype = parameter, params_dtype

    def install(self, layer: Any, linear: PackedLinear | None) -> None:
        """`None` for a module that SGLang did not load, such as a draft's head."""
        weight = torch.empty(
            len(self.symbolic), 0, dtype=_WEIGHT_DTYPE, device=self.symbolic.device
        )
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        layer.weight.packed = linear and PackedWeight(linear, self.dtype)
        del self.symbolic  # it holds the 16-bit parts' shards open

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        packed = layer.weight.packed
        if torch.compiler.is_compiling():
            out: torch.Tensor = _traceable(x, packed.handle, packed.outputs)
        else:  # the dispatcher would cost more than a small launch does
            out = packed.times(x)
        return out if bias is None else out.add_(bias)

    def apply_into(
        self, layer: Any, x: torch.Tensor, output: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return output.copy_(self.apply(layer, x, bias))


def compute_logits(
    original: Original, processor: Any, x: torch.Tensor, head: Any, *args: Any, **kwargs: Any
) -> Any:
    """SGLang would multiply by a borrowed weight itself, and round a quantized head's logits."""
    if (packed := packed_weight(head)) is None:
        return original(processor, x, head, *args, **kwargs)
    in_fp32 = processor.use_fp32_lm_head or processor.use_fp32_lm_head_output
    return packed.times(x.to(packed.dtype), torch.float32 if in_fp32 else None)
