"""The checkpoint that is being converted: its experts, in any format, and its other tensors."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from sglang_laguna.checkpoint.float4 import read_float4
from sglang_laguna.checkpoint.markers import refuse_unfinished
from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS, read_quantization
from sglang_laguna.convert.sources.expert import DenseExpert, StoredExpert, StoredMatrix
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.models.spec import PROJECTIONS, model_spec
from sglang_laguna.storage.files import errors_at, read_json
from sglang_laguna.storage.tensor_folder import TensorFolder

_PLAIN_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_KV_SCALES = (".k_scale", ".v_scale")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


class Source:
    def __init__(self, folder: Path) -> None:
        refuse_unfinished(folder)
        self.folder = folder
        self.config = read_json(folder / "config.json")
        with errors_at(folder / "config.json"):
            self.spec = model_spec(self.config)
        self.quantization = read_quantization(folder, self.config)
        self.flavour = self.quantization.flavour if self.quantization else COMPRESSED_TENSORS
        self.base = TensorFolder(folder)
        self._stacked_layers = {
            name: layer
            for layer in self.spec.sparse_layers
            for name in self.spec.stacked_names(layer)
        }

    def require_every_expert(self) -> None:
        """Refuse a compacted or partly downloaded checkpoint before any work is spent on it."""
        if self.base.absent:
            name, shard = min(self.base.absent.items())
            raise LagunaError(f"{self.folder} lacks the shard {shard!r}, which holds {name!r}")
        for layer in self.spec.sparse_layers:
            for name in self._expert_weights(layer):
                if name not in self.base:
                    raise LagunaError(
                        f"{self.folder} lacks {name}; it must be a whole checkpoint, not a hybrid"
                    )

    def identity(self) -> str:
        """A digest of the config and of samples of each shard, which a copy of the folder keeps."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for shard in self.base.shards:
            size = shard.stat().st_size
            with shard.open("rb") as file:
                for sample in range(_SAMPLES):
                    file.seek(size * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:16]

    def is_quantized(self, module: str) -> bool:
        return f"{module}.{self.flavour.global_scale}" in self.base

    def is_nvfp4(self, layer: int) -> bool:
        return self.is_quantized(self.spec.matrix_name(layer, 0, "gate"))

    def quantizes_activations(self) -> bool:
        """Whether new NVFP4 matrices need input scales: all do, but in a weight-only source."""
        suffix = f".{self.flavour.input_scale}"
        return not self.quantization or any(name.endswith(suffix) for name in self.base.names)

    def expert_layer(self, name: str) -> int | None:
        """The layer whose routed experts this tensor belongs to."""
        if tensor := self.spec.parse(name):
            return tensor.layer
        return self._stacked_layers.get(name)

    def expert_bytes(self) -> dict[int, int]:
        """The stored size of each layer's routed experts."""
        sizes = dict.fromkeys(self.spec.sparse_layers, 0)
        for name in self.base.names:
            if (layer := self.expert_layer(name)) in sizes:
                sizes[layer] += self.base.info(name).nbytes
        return sizes

    def other_weights(self) -> list[str]:
        """Every weight outside the routed experts, by the name that it has when not quantized."""
        flavour, names = self.flavour, []
        for name in self.base.names:
            module, _, suffix = name.rpartition(".")
            if self.expert_layer(name) is not None or name.endswith(_KV_SCALES):
                continue
            if suffix == flavour.codes:
                names.append(f"{module}.weight")
            elif not self.is_quantized(module) or suffix == "bias":
                names.append(name)
        return names

    def read_dense(self, name: str, device: torch.device) -> torch.Tensor:
        """One of `other_weights` in fp32."""
        module, _, suffix = name.rpartition(".")
        if suffix != "weight" or not self.is_quantized(module):
            return self._read_plain(name).to(device).float()
        flavour = self.flavour
        codes, scales, scale = (self.base.read(f"{module}.{s}") for s in flavour.weight_suffixes)
        return Nvfp4Matrix(codes, scales, flavour.multiplier(module, scale)).to(device).dequantize()

    def read_experts(self, layer: int, ids: Iterable[int]) -> Iterator[StoredExpert]:
        spec = self.spec
        if not self._is_stacked(layer):
            for expert in ids:
                yield {name: self._read_matrix(layer, expert, name) for name in PROJECTIONS}
            return
        front, back = spec.stacked_names(layer)
        fronts = self._read_expert_weight(front, (spec.num_experts, 2 * spec.width, spec.hidden))
        backs = self._read_expert_weight(back, (spec.num_experts, spec.hidden, spec.width))
        for expert in ids:
            gate, up = fronts[expert].chunk(2)
            yield {"gate": gate.clone(), "up": up.clone(), "down": backs[expert].clone()}

    def dense_experts(self, layer: int, device: torch.device) -> list[DenseExpert]:
        stored = self.read_experts(layer, range(self.spec.num_experts))
        return [DenseExpert.of(expert, device) for expert in stored]

    def _expert_weights(self, layer: int) -> Iterable[str]:
        if self._is_stacked(layer):
            return self.spec.stacked_names(layer)
        suffix = self.flavour.scales if self.is_nvfp4(layer) else "weight"
        experts = range(self.spec.num_experts)
        return (
            f"{self.spec.matrix_name(layer, e, p)}.{suffix}" for e in experts for p in PROJECTIONS
        )

    def _is_stacked(self, layer: int) -> bool:
        return self.spec.stacked_names(layer)[0] in self.base

    def _read_matrix(self, layer: int, expert: int, projection: str) -> StoredMatrix:
        if self.is_nvfp4(layer):
            return self._read_nvfp4(layer, expert, projection)
        name = f"{self.spec.matrix_name(layer, expert, projection)}.weight"
        return self._read_expert_weight(name, self.spec.matrix_shape(projection))

    def _read_nvfp4(self, layer: int, expert: int, projection: str) -> Nvfp4Matrix:
        prefix = self.spec.matrix_name(layer, expert, projection)
        matrix = read_float4(self.base, prefix, self.spec.matrix_shape(projection))
        assert isinstance(matrix, Nvfp4Matrix)
        return matrix

    def _read_expert_weight(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        weight = self._read_plain(name)
        if weight.shape != shape:
            raise LagunaError(
                f"{name} in {self.folder} has shape {list(weight.shape)}, "
                f"but config.json makes it {list(shape)}"
            )
        if not weight.isfinite().all():
            raise LagunaError(f"{name} in {self.folder} holds NaN or infinity")
        return weight

    def _read_plain(self, name: str) -> torch.Tensor:
        tensor = self.base.read(name)
        if tensor.dtype not in _PLAIN_TYPES:
            raise LagunaError(
                f"{name} in {self.folder} is {tensor.dtype}; it must be NVFP4 or unquantized"
            )
        return tensor
