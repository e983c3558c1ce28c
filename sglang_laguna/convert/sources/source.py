"""The checkpoint that is being converted: its experts, in any format, and its other tensors."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import torch

from sglang_laguna.checkpoint.description import quantization_config
from sglang_laguna.checkpoint.float4 import FLOAT4_SUFFIXES, find_float4
from sglang_laguna.checkpoint.markers import refuse_unfinished
from sglang_laguna.checkpoint.nvfp4_layouts import (
    COMPRESSED_TENSORS,
    MODELOPT_FILE,
    read_quantization,
)
from sglang_laguna.convert.sources.expert import DecodedExperts, SourceExpert, dense
from sglang_laguna.convert.sources.matrices import (
    SCALE_SUFFIXES,
    check_weight,
    is_quantized,
    read_matrix,
    read_weight,
)
from sglang_laguna.convert.sources.stacks import Stacks, is_stacked
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import NVFP4, Encoding
from sglang_laguna.formats.fp8 import Fp8Matrix
from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import errors_at, read_json
from sglang_laguna.storage.tensor_file import StoredTensor, TensorFile
from sglang_laguna.storage.tensor_folder import TensorFolder

_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".prob_scale")
# Older checkpoints saved these. transformers and SGLang compute their own.
_ROTARY_TABLE = ".rotary_emb.inv_freq"
_SAMPLES, _SAMPLE_BYTES = 64, 4096


class Description:
    """What a model's JSON files say, which is known before its weights are downloaded."""

    def __init__(self, folder: Path) -> None:
        refuse_unfinished(folder)
        self.folder = folder
        self.config = read_json(folder / "config.json")
        with errors_at(folder / "config.json"):
            self.spec = model_spec(self.config)
        # Of NVFP4 alone.
        self.quantization = read_quantization(folder, self.config, others=True)
        self.flavour = self.quantization.flavour if self.quantization else COMPRESSED_TENSORS

    @property
    def raw_quantization(self) -> object:
        """The description of its quantization, as a `quantization_config`."""
        legacy = self.folder / MODELOPT_FILE
        if (raw := quantization_config(self.config)) or not legacy.exists():
            return raw
        return {"quant_method": "modelopt"} | read_json(legacy)


class Source(Description):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.base = TensorFolder(folder)
        self.spec = self.spec.named_as(self.base)
        self._stacked_layers = {
            name.removesuffix(".weight"): layer
            for layer in self.spec.sparse_layers
            for name in self.spec.stacked_names(layer)
        }
        self._float4: dict[int, Encoding | None] = {}

    def require_every_expert(self) -> None:
        """Refuse missing, misshapen or unusable experts before any work is spent on them."""
        if self.base.absent:
            name, shard = min(self.base.absent.items())
            raise LagunaError(f"{self.folder} lacks the shard {shard!r}, which holds {name!r}")
        for layer in self.spec.sparse_layers:
            used = set(self._check_experts(layer))
            if surplus := [name for name in self.expert_names[layer] if name not in used]:
                raise LagunaError(
                    f"{self.folder} holds {surplus[0]}, which hybrid experts have no place for: "
                    "unknown biases, zero points and per-channel input scales are not supported"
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

    @cached_property
    def unlisted_drafts(self) -> dict[str, StoredTensor]:
        """MTP tensors in files that the index omits, as some do `mtp.safetensors`."""
        found: dict[str, StoredTensor] = {}
        for path in sorted(set(self.folder.glob("[!.]*.safetensors")) - set(self.base.shards)):
            try:
                with errors_at(path), TensorFile(path) as file:
                    infos = file.header()[0]
            except LagunaError:
                if "mtp" in path.name.lower():
                    raise
                continue  # other weights, which need not have been downloaded
            for name, info in infos.items():
                if self.spec.is_draft(name) and name not in self.base:
                    if name in found:
                        raise found[name].fault(f"is also in {path.name}; delete the older file.")
                    found[name] = StoredTensor(path, name, info)
        return found

    def is_quantized(self, module: str) -> bool:
        return is_quantized(self.base, module)

    def float4(self, layer: int) -> Encoding | None:
        """NVFP4 or MXFP4, if every expert of the layer is stored so, and can be kept hot."""
        if layer not in self._float4:
            found = (find_float4(self.base, *matrix) for matrix in self._matrices(layer))
            kinds = {matrix.encoding if matrix else None for matrix in found}
            self._float4[layer] = kinds.pop() if len(kinds) == 1 else None
        return self._float4[layer]

    def is_nvfp4(self, layer: int) -> bool:
        return self.float4(layer) == NVFP4

    def quantizes_activations(self) -> bool:
        """Whether new NVFP4 matrices need input scales: all do, but in a weight-only source."""
        suffix = f".{self.flavour.input_scale}"
        return not self.quantization or any(name.endswith(suffix) for name in self.base.names)

    def expert_layer(self, name: str) -> int | None:
        """The layer whose routed experts this tensor belongs to."""
        if tensor := self.spec.parse(name):
            return tensor.layer
        stems = (name, name.rpartition(".")[0], name.rpartition("_proj")[0] + "_proj")
        return next((self._stacked_layers[s] for s in stems if s in self._stacked_layers), None)

    @cached_property
    def expert_names(self) -> dict[int, list[str]]:
        """The tensors of each sparse layer's routed experts."""
        names: dict[int, list[str]] = {layer: [] for layer in self.spec.sparse_layers}
        for name in self.base.names:
            if (layer := self.expert_layer(name)) in names:
                names[layer].append(name)
        return names

    def expert_bytes(self) -> dict[int, int]:
        """The stored size of each layer's routed experts."""
        return {layer: self.nbytes(names) for layer, names in self.expert_names.items()}

    def nbytes(self, names: Iterable[str]) -> int:
        return sum(self.base.info(name).nbytes for name in names)

    def other_weights(self) -> list[str]:
        """What the model runs besides its routed experts, by the names that it has unquantized."""
        names = []
        for name in self.base.names:
            module, _, suffix = name.rpartition(".")
            if self.expert_layer(name) is not None or self.spec.is_draft(name):
                continue
            if suffix == "weight_packed":
                names.append(f"{module}.weight")
            elif not (suffix in SCALE_SUFFIXES and self.is_quantized(module)):
                names.append(name)
        return [name for name in names if not name.endswith((*_CACHE_SCALES, _ROTARY_TABLE))]

    def read_dense(self, name: str, device: torch.device) -> torch.Tensor:
        """One of `other_weights` in fp32, unless it is a table of indices."""
        module, _, suffix = name.rpartition(".")
        if suffix == "weight":
            return dense(read_matrix(self.base, module), device)
        if not self.base.info(name).dtype.is_floating_point:
            return self.base.read(name).to(device)
        return dense(read_weight(self.base, name), device)

    def read_expert(self, layer: int, expert: int) -> SourceExpert:
        spec = self.spec
        if stacks := self._stacks(layer):
            matrices = stacks.matrices(expert)
        else:
            matrices = {
                p: read_matrix(self.base, spec.matrix_name(layer, expert, p), spec.matrix_shape(p))
                for p in spec.projections
            }
        for projection, matrix in matrices.items():
            values = matrix.codes.bfloat16() if isinstance(matrix, Fp8Matrix) else matrix
            if (
                isinstance(values, torch.Tensor)
                and not torch.stack(values.aminmax()).isfinite().all()
            ):
                name = spec.matrix_name(layer, expert, projection)
                raise LagunaError(f"{name} in {self.folder} holds NaN or infinity")
        return matrices | self._biases(layer, expert)

    def expert_biases(self, layer: int) -> dict[str, torch.Tensor]:
        """A layer's, by the names that they have beside a trellis."""
        spec, found = self.spec, {}
        for expert in range(spec.num_experts):
            for name, bias in zip(
                spec.projections, self._biases(layer, expert).values(), strict=True
            ):
                assert isinstance(bias, torch.Tensor)
                found[f"{spec.matrix_name(layer, expert, name)}.bias"] = bias
        return found

    def dense_experts(
        self, layer: int, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> DecodedExperts:
        stored = [self.read_expert(layer, expert) for expert in range(self.spec.num_experts)]
        return DecodedExperts(stored, device, dtype)

    def _stacks(self, layer: int) -> Stacks | None:
        given = self.base, self.spec, layer
        return Stacks(*given) if is_stacked(*given) else None

    def _biases(self, layer: int, expert: int) -> SourceExpert:
        """The one family that has them is published only in stacks."""
        return Stacks(self.base, self.spec, layer).biases(expert) if self.spec.family.biased else {}

    def _matrices(self, layer: int) -> Iterator[tuple[str, tuple[int, int]]]:
        for expert in range(self.spec.num_experts):
            for name in self.spec.projections:
                yield self.spec.matrix_name(layer, expert, name), self.spec.matrix_shape(name)

    def _check_experts(self, layer: int) -> Iterator[str | None]:
        """Check a layer's headers, and name every tensor that has a use."""
        if self._stacks(layer) or self.spec.family.biased:
            yield from Stacks(self.base, self.spec, layer).check()
            return
        for module, shape in self._matrices(layer):
            if find_float4(self.base, module, shape):
                yield from (f"{module}.{suffix}" for suffix in FLOAT4_SUFFIXES)
                continue
            if (name := f"{module}.weight") not in self.base:
                raise LagunaError(
                    f"{self.folder} lacks {name}; it must be a whole checkpoint, not a hybrid"
                )
            yield from (name, check_weight(self.base, name, shape), f"{module}.input_scale")
