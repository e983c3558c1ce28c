"""Matrices that are no trellis, but that a pack stores otherwise than SGLang takes them.

exllamav3 pads, cuts and alters a matrix even when it leaves it in 16 bits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from sglang_laguna.checkpoint.dense import part_modules, whole_module
from sglang_laguna.checkpoint.others import WEIGHT_SCALES
from sglang_laguna.checkpoint.up_scale import DIVISOR, clear_up_scale
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.fp8 import FP8_TYPES, Fp8Matrix
from sglang_laguna.models.dense_sizes import true_shape
from sglang_laguna.models.needless import is_embedding, is_head
from sglang_laguna.models.spec import ModelSpec, padded
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_file import DerivedTensor, StoredTensor, describe
from sglang_laguna.storage.tensor_folder import TensorFolder

_PLAIN_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_WITNESSES = 8  # experts
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class _Part:
    weight: StoredTensor
    bias: StoredTensor | None
    shape: tuple[int, int]  # `(out, in)` without the padding
    heads: tuple[int, int, int] | None = None  # as in `Altered`
    factor: float = 1.0  # that it was stored with

    @property
    def is_as_stored(self) -> bool:
        return self.shape == self.weight.info.shape and self.factor == 1

    def read_weight(self) -> torch.Tensor:
        stored = self.weight.read()
        kept = self._outputs(stored)[:, : self.shape[1]]
        if kept.count_nonzero() != stored.count_nonzero():
            raise self.weight.fault(f"has weights beyond config.json's {list(self.shape)}.")
        return kept / self.factor

    def read_bias(self) -> torch.Tensor:
        assert self.bias
        return self._outputs(self.bias.read()) / self.factor

    def _outputs(self, stored: torch.Tensor) -> torch.Tensor:
        count, real, wide = self.heads or (1, self.shape[0], self.shape[0])
        return stored[: count * wide].unflatten(0, (count, wide))[:, :real].flatten(0, 1)


def restore_plain(
    tensors: TensorFolder, spec: ModelSpec, names: Iterable[str], folded: bool
) -> Iterator[DerivedTensor]:
    """The source's tensors, for those of `names` that are not.

    `folded` if exllamav3 is known to have written them. Otherwise they may show that themselves.
    """
    modules: dict[str, set[str]] = defaultdict(set)
    for name in names:
        (module, _, suffix), (dtype, shape, *_) = name.rpartition("."), tensors.info(name)
        if suffix == "weight" and dtype in _PLAIN_TYPES and len(shape) == 2 and all(shape):
            modules[whole_module(spec, module)].add(module)
    stored = cache(partial(_find_part, tensors, spec))
    # No other tool pads heads.
    folded = folded or any(stored(module).heads for found in modules.values() for module in found)
    divisor = cache(lambda layer: _up_divisor(tensors, spec, layer) or (DIVISOR if folded else 1))

    def find(module: str) -> _Part:
        part = stored(module)
        if part.weight.info.dtype != torch.float16:  # the only type that exllamav3 saves
            return part
        if expert := spec.parse(part.weight.name):
            is_divided = expert.projection == "up" and spec.family.may_divide_up(expert.layer)
            return replace(part, factor=1 / divisor(expert.layer)) if is_divided else part
        if not folded:
            return part
        return replace(part, factor=spec.family.altered(spec.text_config, module).factor)

    for whole, found in modules.items():
        parts = [find(module) for module in part_modules(spec, whole, found)]
        if whole not in found or not parts[0].is_as_stored:
            yield from _joined(spec, whole, parts)


def widen_fp8(tensors: TensorFolder, names: Iterable[str]) -> Iterator[DerivedTensor]:
    """Under an FP8 description SGLang still builds heads and embeddings in 16 bits."""
    for name in names:
        module, _, suffix = name.rpartition(".")
        if suffix == "weight" and (is_head(name) or is_embedding(name)):
            codes = tensors[name]
            scales = list(filter(None, (tensors.get(f"{module}.{it}") for it in WEIGHT_SCALES)))
            if codes.info.dtype in FP8_TYPES and len(codes.info.shape) == 2 and len(scales) == 1:
                build = partial(_widened, codes, scales[0])
                shape = codes.info.shape
                yield DerivedTensor.of(name, torch.bfloat16, shape, (codes, *scales), build)


def _find_part(tensors: TensorFolder, spec: ModelSpec, module: str) -> _Part:
    weight, bias = tensors[f"{module}.weight"], tensors.get(f"{module}.bias")
    if weight.info.dtype not in _PLAIN_TYPES or len(weight.info.shape) != 2:
        raise weight.fault(
            f"is {describe(*weight.info[:2])}, unlike the other parts of its matrix."
        )
    outputs, inputs = weight.info.shape
    if expert := spec.parse(weight.name):
        true = spec.matrix_shape(expert.projection)
        is_padded = tuple(map(padded, true)) == (outputs, inputs)
        return _trimmed(_Part(weight, bias, (outputs, inputs)), true if is_padded else None)
    with errors_at(tensors.model_dir / "config.json"):
        heads = spec.family.altered(spec.text_config, module).heads
    if heads and outputs == padded(heads[0] * heads[2]):
        return _Part(weight, bias, (heads[0] * heads[1], inputs), heads)
    part = _Part(weight, bias, (outputs, inputs))
    return _trimmed(part, true_shape(spec, module, part.shape))


def _trimmed(part: _Part, shape: tuple[int, int] | None) -> _Part:
    """Padding is zero. Where there are weights, the sizes that we know do not tell the whole."""
    if shape in (None, part.shape):
        return part
    assert shape
    stored = part.weight.mapped()
    is_padding = not (stored[shape[0] :][-1:].any() or stored[0, shape[1] :].any())
    return replace(part, shape=shape) if is_padding else part


def _joined(spec: ModelSpec, whole: str, parts: list[_Part]) -> Iterator[DerivedTensor]:
    axis, first = int(whole.endswith("down_proj")), parts[0]
    for part in parts:
        least = part.heads[0] * part.heads[2] if part.heads else part.shape[0]
        if part.shape[1 - axis] != first.shape[1 - axis]:
            raise part.weight.fault(f"does not fit beside {first.weight.name}.")
        if part.bias and not (len(part.bias.info.shape) == 1 and least <= part.bias.info.shape[0]):
            raise part.bias.fault(f"must have one value for each of {least} outputs.")
        if not axis and bool(part.bias) != bool(first.bias):
            raise part.weight.fault(f"and {first.weight.name} must both have a bias, or neither.")
    if ".slice." in first.weight.name:  # the last slice has the whole's padding
        stored, last = _shape(parts, axis), parts[-1]
        cut = stored[axis] - true_shape(spec, whole, stored)[axis]
        outputs, inputs = last.shape
        if cut < last.shape[axis]:
            parts[-1] = _trimmed(last, (outputs, inputs - cut) if axis else (outputs - cut, inputs))

    def read_weight() -> torch.Tensor:
        return torch.cat([part.read_weight() for part in parts], axis)

    def read_bias() -> torch.Tensor:
        found = [part.read_bias() for part in parts if part.bias]
        return torch.stack(found).sum(0) if axis else torch.cat(found)

    shape, weights = _shape(parts, axis), [part.weight for part in parts]
    yield DerivedTensor.of(f"{whole}.weight", weights[0].info.dtype, shape, weights, read_weight)
    if biases := [part.bias for part in parts if part.bias]:
        yield DerivedTensor.of(f"{whole}.bias", biases[0].info.dtype, shape[:1], biases, read_bias)


def _shape(parts: Sequence[_Part], axis: int) -> tuple[int, int]:
    outputs, inputs = zip(*(part.shape for part in parts), strict=True)
    return (outputs[0], sum(inputs)) if axis else (sum(outputs), inputs[0])


def _up_divisor(tensors: TensorFolder, spec: ModelSpec, layer: int) -> int | None:
    """exllamav3 did not always divide, and a layer without trellises must tell for itself."""

    def size(expert: int, projection: str) -> float:
        weight = tensors.mapped(f"{spec.matrix_name(layer, expert, projection)}.weight")
        return float(weight[:16].float().norm())

    experts = range(min(_WITNESSES, spec.experts_in(layer)))
    sizes = [(size(expert, "gate"), size(expert, "up")) for expert in experts]
    return clear_up_scale([gate / up for gate, up in sizes if gate and up])


def _widened(codes: StoredTensor, scales: StoredTensor) -> torch.Tensor:
    stored = codes.read(), scales.read()
    try:
        matrix = Fp8Matrix.of(*stored)
    except LagunaError as error:
        raise codes.fault(f"is FP8, but {error}") from None
    weight = torch.empty(codes.info.shape, dtype=torch.bfloat16, device="cpu")
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        weight[rows] = Fp8Matrix(matrix.codes[rows], matrix.row_scales[rows]).dequantize()
    return weight
