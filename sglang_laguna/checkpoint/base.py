"""The base: the safetensors shards of an ordinary checkpoint, full or compacted."""

from __future__ import annotations

import hashlib
from collections.abc import KeysView
from pathlib import Path

import torch

from sglang_laguna.checkpoint.nvfp4_layouts import Nvfp4Layout
from sglang_laguna.checkpoint.tier_map import TierMap
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.fields import as_object, shown
from sglang_laguna.storage.files import errors_at, read_json, write_json
from sglang_laguna.storage.tensor_file import TensorFile, TensorInfo

INDEX_NAME = "model.safetensors.index.json"
# In the config.json of a compacted base, so that other backends can refuse it by name.
CONFIG_KEY = "laguna_hybrid"
_SAMPLE_BYTES = 4096


class Base:
    """Reads every shard's header at once, and tensors on demand. Safe under threads."""

    def __init__(self, model_dir: Path, use_index: bool = True) -> None:
        self.model_dir = model_dir
        self._tensors: dict[str, tuple[Path, TensorInfo]] = {}
        # The index only chooses among the files that are here: its strings never become paths.
        shards = sorted(model_dir.glob("[!.]*.safetensors"))
        listed = _read_index(model_dir / INDEX_NAME) if use_index else {}
        wanted = set(listed.values())
        self.shards = [path for path in shards if not listed or path.name in wanted]
        for path in self.shards:
            self._add_shard(path)
        # What the index promises in vain, each with its shard's name.
        self.absent = {name: shard for name, shard in listed.items() if name not in self}
        if not self._tensors:
            raise LagunaError(f"{model_dir}: the folder holds no safetensors weights.")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def names(self) -> KeysView[str]:
        return self._tensors.keys()

    def path(self, name: str) -> Path:
        """The file to errors_at for a tensor: its shard, or the folder if it is missing."""
        return self._tensors[name][0] if name in self else self.model_dir

    def info(self, name: str) -> TensorInfo:
        if name in self.absent and all(path.name != self.absent[name] for path in self.shards):
            raise LagunaError(
                f"{self.model_dir}: the shard {shown(self.absent[name])} is missing, "
                f"and the index says that it holds {shown(name)}."
            )
        if name not in self:
            raise LagunaError(f"{self.model_dir}: the tensor {shown(name)} is missing.")
        return self._tensors[name][1]

    def read(self, name: str) -> torch.Tensor:
        info, path = self.info(name), self.path(name)
        with errors_at(path), TensorFile(path) as file:
            return file.read(info)

    def mapped(self, name: str) -> torch.Tensor:
        """Like `read`, but only what is used gets read. It holds a descriptor: drop it soon."""
        info, path = self.info(name), self.path(name)
        with errors_at(path), TensorFile(path) as file:
            return file.mapped(info)

    def sample(self, name: str) -> bytes:
        """The first bytes of a tensor."""
        info, path = self.info(name), self.path(name)
        size = min(info.nbytes, _SAMPLE_BYTES)
        with errors_at(path), TensorFile(path) as file:
            return file.read(TensorInfo(torch.uint8, (size,), size, info.offset)).numpy().tobytes()

    def read_nvfp4(
        self, spec: ModelSpec, flavour: Nvfp4Layout, layer: int, expert: int, projection: str
    ) -> Nvfp4Matrix:
        prefix = spec.matrix_name(layer, expert, projection)
        tensors = [self.read(f"{prefix}.{suffix}") for suffix in flavour.weight_suffixes]
        codes, scales, global_scale = tensors
        with errors_at(self.path(f"{prefix}.{flavour.scales}")):
            for suffix, tensor in zip(flavour.weight_suffixes, tensors, strict=True):
                flavour.check_layout(prefix, suffix, tensor, spec.matrix_shape(projection))
            flavour.check_scales(prefix, scales)
            return Nvfp4Matrix(codes, scales, flavour.multiplier(prefix, global_scale))

    def _add_shard(self, path: Path) -> None:
        with errors_at(path), TensorFile(path) as file:
            for name, info in file.header()[0].items():
                if name in self:
                    raise LagunaError(f"{shown(name)} is also in {self.path(name).name}.")
                self._tensors[name] = path, info


def write_index(model_dir: Path) -> None:
    """Index the shards that are in the folder now."""
    base = Base(model_dir, use_index=False)
    index = {
        "metadata": {"total_size": sum(base.info(name).nbytes for name in base.names)},
        "weight_map": {name: base.path(name).name for name in sorted(base.names)},
    }
    write_json(model_dir / INDEX_NAME, index)


def base_fingerprint(base: Base, spec: ModelSpec, flavour: Nvfp4Layout, tier_map: TierMap) -> str:
    """A digest of samples of each hybrid layer's router and of one of its hot experts.

    It is the same for a full base and a compacted one, in either flavour, however it is sharded.
    """
    digest = hashlib.sha256()
    for layer, plan in sorted(tier_map.layers.items()):
        if spec.router_name(layer) in base:
            digest.update(base.sample(spec.router_name(layer)))
        if plan.hot:
            prefix = spec.matrix_name(layer, min(plan.hot), "down")
            digest.update(base.sample(f"{prefix}.{flavour.codes}"))
    return digest.hexdigest()[:32]


def stock_guard(
    spec: ModelSpec, flavour: Nvfp4Layout, tier_map: TierMap
) -> dict[str, torch.Tensor]:
    """Tensors that keep a compacted base from loading on a stock MoE.

    Most loaders do not notice absent experts and would serve uninitialised memory. None can
    load codes of this shape, while ours skips whatever belongs to a tail expert.
    """
    return {
        f"{spec.matrix_name(layer, min(plan.tail), 'down')}.{flavour.codes}": torch.zeros(
            3, dtype=torch.uint8
        )
        for layer, plan in tier_map.layers.items()
        if plan.tail
    }


def _read_index(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    index = read_json(path)
    with errors_at(path):
        shards = as_object(index.get("weight_map"), "weight_map")
        if not all(isinstance(shard, str) for shard in shards.values()):
            raise LagunaError("every value of weight_map must be a file name.")
    return shards
