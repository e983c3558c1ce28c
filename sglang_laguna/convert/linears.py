"""Which matrices outside the routed experts are encoded, and at what rate, from headers alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from sglang_laguna.convert.jobs import Job, Matrix
from sglang_laguna.convert.options import COPIED, LEAST_HEAD_BITS
from sglang_laguna.convert.quantizers.distortion import encoding_at
from sglang_laguna.formats.codebooks import CODEBOOKS, MUL1
from sglang_laguna.formats.fp8 import FP8_TYPES
from sglang_laguna.models.dense_sizes import true_shape
from sglang_laguna.models.family import Config
from sglang_laguna.models.packed_modules import HEAD, STORED_IN, last_word, must_decode
from sglang_laguna.models.spec import ModelSpec, padded
from sglang_laguna.storage.tensor_folder import TensorFolder

_PLAIN_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# A weight and what scales it. Its bias, and any scale of the KV cache, are not the trellis's.
_REPLACED = (
    "weight",
    "weight_scale",
    "weight_scale_inv",
    "scale",
    "input_scale",
    "activation_scale",
)
# Padded to 128 channels, a narrower matrix could grow.
_FEWEST_CHANNELS = 64


@dataclass(frozen=True)
class Linear:
    module: str  # the source's name
    layer: int  # for the head, the count of layers
    outputs: int
    inputs: int
    bits: int
    codebook: str = MUL1.name  # the one asked for

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def job(self) -> Job:
        matrix = Matrix(self.module, self.outputs, self.inputs)
        return Job(self.layer, (matrix,), encoding_at(self.bits, CODEBOOKS[self.codebook]))

    @property
    def nbytes(self) -> int:
        return self.job.nbytes

    def replaced(self, tensors: TensorFolder) -> list[str]:
        """The source's tensors that it takes the place of."""
        names = (f"{self.module}.{suffix}" for suffix in _REPLACED)
        return [name for name in names if name in tensors]


def find_linears(config: Config, spec: ModelSpec, tensors: TensorFolder, bits: int) -> list[Linear]:
    """What `--linear-bits` encodes of a source, in the order of its layers."""
    found = []
    for name in sorted(name for name in tensors.names if name.endswith(".weight")):
        dtype, shape = tensors.info(name)[:2]
        if len(shape) != 2 or dtype not in (*_PLAIN_TYPES, *FP8_TYPES):
            continue
        # FP8 cannot stay beside a trellis in a module that the server fuses.
        if min(shape) >= _FEWEST_CHANNELS or dtype in FP8_TYPES:
            found.append(linear_of(config, spec, name.removesuffix(".weight"), shape, bits))
    return sorted(filter(None, found), key=lambda linear: linear.layer)


def linear_of(
    config: Config, spec: ModelSpec, module: str, shape: tuple[int, ...], bits: int
) -> Linear | None:
    """`None` for a module that is copied, whatever its type."""
    name, (outputs, inputs) = f"{module}.weight", shape
    if bits == COPIED or spec.parse(name) or spec.is_draft(name) or must_decode(module):
        return None
    # A reader tells padding from weights by the config alone.
    if true_shape(spec, module, (padded(outputs), padded(inputs))) != (outputs, inputs):
        return None
    if (layer := spec.layer_of(name)) is not None:
        return Linear(module, layer, outputs, inputs, bits)
    is_tied = any(it.get("tie_word_embeddings") for it in (config, spec.text_config))
    if is_tied or last_word(module) not in STORED_IN[HEAD]:
        return None
    return Linear(module, spec.num_layers, outputs, inputs, max(bits, LEAST_HEAD_BITS))


def nearest_sparse_layer(spec: ModelSpec, layer: int) -> int:
    """The one that `--layers` takes a dense layer, or the head, along with."""
    return min(spec.sparse_layers, key=lambda other: abs(other - layer))
