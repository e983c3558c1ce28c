"""Where one model's linear layers come from, and which of them stay packed."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import cpu_has_amx_support

from sglang_laguna.backend.compat import Original
from sglang_laguna.backend.linear import PackedLinearMethod
from sglang_laguna.backend.refusals import refusal
from sglang_laguna.backend.symbolic import Block, PlainSource, SymbolicWeight, whole
from sglang_laguna.checkpoint.dense import DenseTrellis
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.environment import LINEARS_SETTING
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.linear import LinearWeights
from sglang_laguna.models.dense_sizes import is_in_vision_tower
from sglang_laguna.models.packed_modules import (
    HEAD,
    STORED_IN,
    kind_of,
    may_hold,
    places_in,
    stored_place,
)
from sglang_laguna.models.spec import padded
from sglang_laguna.ops.linear import prepare_linear


@dataclass(eq=False)
class StoredLinear:
    """Remembers what became of a trellis."""

    matrix: DenseTrellis
    is_packed: bool = False
    is_decoded: bool = False

    def read(self, dtype: torch.dtype) -> LinearWeights:
        self.is_packed = True
        return self.matrix.read()

    def decode(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        self.is_decoded = True
        return self.matrix.decode(device, dtype)


class LinearSource:
    """For the model itself, or for its `mtp` layers. `packed` names the stored modules to keep so.

    SGLang builds a module before it says what goes into it. So each that may get a trellis is
    built packed, and one that gets only 16-bit weights becomes an ordinary module again.
    A draft from another checkpoint is not ours, and has no trellis.
    """

    def __init__(
        self, checkpoint: Checkpoint, packed: Collection[str], mtp: bool, is_ours: bool
    ) -> None:
        if packed and cpu_has_amx_support():  # those read the head's and attention's weights
            raise refusal(
                "packed linears beside SGLang's AMX kernels", f"set {LINEARS_SETTING}=decoded"
            )
        self._checkpoint, self._packed, self._mtp = checkpoint, frozenset(packed), mtp
        own = (module for module in packed if checkpoint.spec.is_draft(module) == mtp)
        self._kinds = set(map(kind_of, own))
        self._packs_head = not set(STORED_IN[HEAD]).isdisjoint(map(kind_of, packed))
        trellises = checkpoint.layout.dense if is_ours else {}
        self._places = {stored_place(checkpoint.spec, module) for module in trellises}
        self.stored: dict[str, StoredLinear] = {}  # those that SGLang's loader was given

    def build_linear(self, original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(layer, *args, **kwargs)
        prefix, described = call.arguments.get("prefix", ""), call.arguments.get("quant_config")
        # The description of the other weights, such as FP8, does not hold for a trellis.
        if not self._places.isdisjoint(places_in(prefix, self._mtp)):
            call.arguments["quant_config"] = None
        original(*call.args, **call.kwargs)
        is_plain = type(layer.quant_method) is UnquantizedLinearMethod
        if is_plain and not self._kinds.isdisjoint(may_hold(prefix)):
            layer.quant_method = PackedLinearMethod(prefix)
        if is_plain and described and prefix.endswith("shared_experts.down_proj"):
            # Where gate and up are FP8, GLM's and DeepSeek's classes compare its block size.
            layer.quant_method.quant_config = described

    def build_head(self, original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
        if not self._packs_head:
            original(layer, *args, **kwargs)
            return
        ours = SimpleNamespace(get_quant_method=lambda *_, **__: PackedLinearMethod(HEAD))
        original(layer, *args, **kwargs | {"quant_config": ours})
        layer.quant_config = kwargs.get("quant_config")

    def weight(self, module: str, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """What SGLang's loader gets for a stored trellis."""
        stored = self.stored[module] = StoredLinear(self._checkpoint.layout.dense[module])
        if module not in self._packed:
            return stored.decode(device, dtype)
        area = whole(stored.matrix.shape)
        return SymbolicWeight(module, area, [Block(area, stored)], dtype, device)

    def unused(self) -> list[str]:
        """Once finished: the weights that SGLang's loader was given, and no module took."""
        dropped = (name for name, it in self.stored.items() if not (it.is_packed or it.is_decoded))
        return [f"{module}.weight" for module in dropped]

    def finish(self, model: torch.nn.Module, is_multimodal: bool) -> None:
        """Put on the device what SGLang's loader has dealt to each module."""
        layers: dict[str, Any] = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(getattr(layer, "quant_method", None), PackedLinearMethod)
        }
        for name, layer in layers.items():
            weight = layer.quant_method.symbolic
            # A draft borrows its target's head, and a server of text alone needs no tower.
            may_be_empty = (
                self._mtp
                if weight.label == HEAD
                else is_in_vision_tower(name) and not is_multimodal
            )
            if layer.weight is weight and (weight.blocks or not may_be_empty):
                self._check(name, weight)
        for layer in layers.values():
            _finish_layer(layer)

    def _check(self, name: str, weight: SymbolicWeight) -> None:
        plain = [it.source.weight for it in weight.blocks if isinstance(it.source, PlainSource)]
        if not weight.is_whole or any(tensor.max().isnan() for tensor in plain):
            raise LagunaError(
                f"{self._checkpoint.model_dir} lacks a tensor of {name}.weight, "
                "or holds NaN in it: download or convert the checkpoint again."
            )
        is_padded = weight.label == HEAD or is_in_vision_tower(name)  # by SGLang, on purpose
        if not is_padded and (size := _wrong_size(weight)):
            raise LagunaError(
                f"{self._checkpoint.model_dir}: a trellis of {name} is {size} than config.json "
                "makes it: use the config.json that belongs to these weights."
            )


def _wrong_size(weight: SymbolicWeight) -> str | None:
    """A parallel layer takes its share from the front of any matrix, and fills up with zeros."""
    ranks, areas = get_parallel(), defaultdict(list)
    for block in weight.blocks:
        areas[block.source].append(block.area)
    stored = [source for source in areas if isinstance(source, StoredLinear)]
    plain = (source.weight for source in areas if isinstance(source, PlainSource))
    is_filled = None in areas or not all(tensor.any() for tensor in plain)
    # On a CPU, SGLang widens layers until the ranks divide them.
    if stored and is_filled and not (weight.is_cpu and ranks.tp_size > 1):
        return "smaller"
    for source in () if ranks.tp_rank else stored:  # only the first is sure of a full share
        taken = sum(len(area.rows) for area in areas[source]), len(areas[source][0].columns)
        sides = zip(taken, source.matrix.shape, strict=True)
        if any(padded(channels * ranks.tp_size) < size for channels, size in sides):
            return "larger"
    return None


def _finish_layer(layer: Any) -> None:
    method = layer.quant_method
    weight: SymbolicWeight = method.symbolic
    if layer.weight is not weight:  # a head that is tied to the embeddings
        pass
    elif any(isinstance(block.source, StoredLinear) for block in weight.blocks):
        method.install(layer, prepare_linear(weight.linear_weights(method.dtype), weight.device))
        return
    elif weight.blocks:
        layer.weight = torch.nn.Parameter(weight.decode(method.dtype), requires_grad=False)
    else:
        method.install(layer, None)
    is_head = weight.label == HEAD
    layer.quant_method = UnquantizedEmbeddingMethod() if is_head else UnquantizedLinearMethod()
