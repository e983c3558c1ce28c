"""Trellis matrices outside the routed experts, which are decoded once, while loading."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from sglang_laguna.checkpoint.stored import StoredMatrix
from sglang_laguna.checkpoint.trellis import (
    TRELLIS_SUFFIXES,
    find_trellis,
    read_vector,
    stored_shape,
)
from sglang_laguna.checkpoint.values import check_matrix, check_trellis
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import ROTATION, TILE, Exl3Matrix
from sglang_laguna.models.dense_sizes import is_in_vision_tower, true_shape
from sglang_laguna.models.family import Altered
from sglang_laguna.models.spec import ModelSpec, padded
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_file import StoredTensor
from sglang_laguna.storage.tensor_folder import TensorFolder

# Decoding takes some 30 bytes a weight, so a head is decoded a few rows at a time.
_WEIGHTS_AT_ONCE = 1 << 23
_DECODED_BYTES = 2  # a weight
_SLICE = re.compile(r"(.+)\.slice\.[0-9]{1,4}")


@contextmanager
def _full_precision() -> Iterator[None]:
    """SGLang turns TF32 on for some models, which would add its error to the decoded weights."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


@dataclass(frozen=True)
class DensePart:
    module: str
    stored: StoredMatrix
    shape: tuple[int, int]  # `(out, in)` without the padding
    bias: StoredTensor | None
    altered: Altered

    @_full_precision()
    def decode(self, device: torch.device | str, dtype: torch.dtype) -> torch.Tensor:
        assert isinstance(self.stored.encoding, Trellis)
        check_matrix(self.stored)
        codes, *vectors = self.stored.tensors
        trellis = codes.read()
        check_trellis(codes, np.asarray(trellis))
        suh, svh = (read_vector(vector).to(device) for vector in vectors)
        trellis, (outputs, inputs) = trellis.to(device), self.shape
        if heads := self.altered.heads:
            outputs = heads[0] * heads[2]
        weight = torch.empty(outputs, inputs, dtype=dtype, device=device)
        step = max(1, _WEIGHTS_AT_ONCE // (len(suh) * ROTATION)) * ROTATION
        for first in range(0, outputs, step):
            rows, tiles = slice(first, first + step), slice(first // TILE, (first + step) // TILE)
            part = Exl3Matrix(trellis[:, tiles], suh, svh[rows], self.stored.encoding.codebook)
            weight[rows] = part.dequantize()[: outputs - first, :inputs] / self.altered.factor
        return self._without_padding(weight)

    def read_bias(self) -> torch.Tensor | None:
        return self._without_padding(self.bias.read()) / self.altered.factor if self.bias else None

    def _without_padding(self, outputs: torch.Tensor) -> torch.Tensor:
        count, real, stored = self.altered.heads or (1, self.shape[0], self.shape[0])
        return outputs[: count * stored].unflatten(0, (count, stored))[:, :real].flatten(0, 1)


@dataclass(frozen=True)
class DenseTrellis:
    """One linear layer of the source. exllamav3 stores some in several parts."""

    parts: tuple[DensePart, ...]
    axis: int  # of the weight, along which the parts join

    @property
    def decoded_bytes(self) -> int:
        return _DECODED_BYTES * sum(part.shape[0] * part.shape[1] for part in self.parts)

    @property
    def added_bytes(self) -> int:
        stored = (tensor for part in self.parts for tensor in part.stored.tensors)
        return self.decoded_bytes - sum(tensor.info.nbytes for tensor in stored)

    def check_values(self) -> None:
        for part in self.parts:
            check_matrix(part.stored)

    def decode(self, device: torch.device | str, dtype: torch.dtype) -> torch.Tensor:
        """The weight as `nn.Linear` holds it."""
        weights = [part.decode(device, dtype) for part in self.parts]
        return torch.cat(weights, self.axis) if len(weights) > 1 else weights[0]

    def bias(self) -> torch.Tensor | None:
        biases = [bias for part in self.parts if (bias := part.read_bias()) is not None]
        if not biases:
            return None
        return torch.cat(biases) if self.axis == 0 else torch.stack(biases).sum(0)


def find_dense(
    tensors: TensorFolder, spec: ModelSpec, names: Iterable[str]
) -> dict[str, DenseTrellis]:
    """By the source's module, the trellis matrices that any of `names` belongs to."""
    modules: dict[str, set[str]] = defaultdict(set)
    for name in names:
        module, _, suffix = name.rpartition(".")
        # A vector without its trellis is a fault too.
        if suffix in ("trellis", "suh", "svh"):
            if module.rpartition(".")[2].startswith("rank"):
                raise tensors[name].fault("is a slice, but only routed experts may be sliced.")
            if suffix == "trellis" and len(tensors.info(name).shape) == 2:
                raise tensors[name].fault(
                    "is an embedding in exllamav3's row format, which is not supported; "
                    "use a pack whose embeddings and n-gram tables are not quantized."
                )
            modules[_whole(spec, module)].add(module)

    return {
        whole: DenseTrellis(
            tuple(_find_part(tensors, spec, part) for part in _parts(spec, whole, found)),
            int(whole.endswith("down_proj")),
        )
        for whole, found in modules.items()
    }


def replaced_names(dense: dict[str, DenseTrellis]) -> Iterator[str]:
    """The tensors that decoding takes the place of, should the checkpoint have them."""
    for module, matrix in dense.items():
        yield f"{module}.weight"
        for part in matrix.parts:
            yield from (f"{part.module}.{suffix}" for suffix in (*TRELLIS_SUFFIXES, "bias"))


def _find_part(tensors: TensorFolder, spec: ModelSpec, module: str) -> DensePart:
    matrix = find_trellis(tensors, module)
    stored_outputs = stored_shape(matrix)[0]
    outputs, inputs = true_shape(spec, module, stored_shape(matrix))
    with errors_at(tensors.model_dir / "config.json"):
        altered = spec.family.altered(spec.text_config, module)
    if altered.heads:
        count, real, wide = altered.heads
        outputs = count * real
        if stored_outputs != padded(count * wide):
            altered = altered._replace(heads=None)
            if stored_outputs != padded(outputs):
                raise matrix.tensors[0].fault(f"does not have config.json's {count} heads.")
    bias = tensors.get(f"{module}.bias")
    least = altered.heads[0] * altered.heads[2] if altered.heads else outputs
    if bias and not (len(bias.info.shape) == 1 and least <= bias.info.shape[0] <= stored_outputs):
        raise bias.fault(f"must have one value for each of {least} outputs.")
    return DensePart(module, matrix, (outputs, inputs), bias, altered)


def _whole(spec: ModelSpec, module: str) -> str:
    if match := _SLICE.fullmatch(module):
        return match[1]
    block, _, leaf = module.rpartition(".")
    for fused, parts in spec.family.vision_parts:
        if leaf in parts and is_in_vision_tower(module):
            return f"{block}.{fused}"
    return module


def _parts(spec: ModelSpec, whole: str, found: set[str]) -> list[str]:
    """All that there must be, in order, so that a missing one is refused by its name."""
    if whole in found:
        return [whole]
    if _SLICE.fullmatch(min(found)):
        return [f"{whole}.slice.{number}" for number in range(len(found))]
    block, _, fused = whole.rpartition(".")
    return [f"{block}.{leaf}" for leaf in dict(spec.family.vision_parts)[fused]]
