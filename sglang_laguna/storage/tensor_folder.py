"""The safetensors shards of one folder, as one set of tensors."""

from __future__ import annotations

from collections.abc import KeysView
from pathlib import Path

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_object, shown
from sglang_laguna.storage.files import INDEX_LIMITS, errors_at, read_json, write_json
from sglang_laguna.storage.tensor_file import StoredTensor, TensorFile, TensorInfo

INDEX_NAME = "model.safetensors.index.json"
_UNSHARDED_NAME = "model.safetensors"
_SAMPLE_BYTES = 4096


class TensorFolder:
    """Reads every shard's header at once, and tensors on demand. Safe under threads.

    An index chooses the shards, and between two copies of a tensor. With `unlisted`, the files
    that it omits add the modules that no other has.
    """

    def __init__(self, model_dir: Path, use_index: bool = True, unlisted: bool = False) -> None:
        self.model_dir = model_dir
        self._tensors: dict[str, StoredTensor] = {}
        # The index only chooses among the files that are here: its strings never become paths.
        present = sorted(model_dir.glob("[!.]*.safetensors"))
        listed = _read_index(model_dir / INDEX_NAME, present) if use_index else {}
        wanted = set(listed.values())
        self.shards = [path for path in present if not listed or path.name in wanted]
        for path in self.shards:
            self._add_shard(path, listed)
        if unlisted and (others := [path for path in present if path not in self.shards]):
            modules = {_module(name) for name in self.names}
            for path in others:
                self._add_shard(path, listed, modules)
            self.shards += others
        # What the index promises in vain, each with its shard's name.
        self.absent = {name: shard for name, shard in listed.items() if name not in self._tensors}
        if not self._tensors:
            raise LagunaError(f"{model_dir}: the folder holds no safetensors weights.")

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> StoredTensor:
        if (stored := self._tensors.get(name)) is not None:
            return stored
        if name in self.absent and all(path.name != self.absent[name] for path in self.shards):
            raise LagunaError(
                f"{self.model_dir}: the shard {shown(self.absent[name])} is missing, "
                f"and the index says that it holds {shown(name)}."
            )
        raise LagunaError(f"{self.model_dir}: the tensor {shown(name)} is missing.")

    def get(self, name: str) -> StoredTensor | None:
        return self._tensors.get(name)

    @property
    def names(self) -> KeysView[str]:
        return self._tensors.keys()

    def path(self, name: str) -> Path:
        """The file to name for a tensor: its shard, or the folder if it is missing."""
        return self[name].path if name in self else self.model_dir

    def info(self, name: str) -> TensorInfo:
        return self[name].info

    def read(self, name: str) -> torch.Tensor:
        return self[name].read()

    def mapped(self, name: str) -> torch.Tensor:
        """Like `read`, but only what is used gets read. It holds a descriptor: drop it soon."""
        path, _, info = self[name]
        with errors_at(path), TensorFile(path) as file:
            return file.mapped(info)

    def sample(self, name: str) -> bytes:
        """The first bytes of a tensor."""
        stored = self[name]
        size = min(stored.info.nbytes, _SAMPLE_BYTES)
        start = TensorInfo(torch.uint8, (size,), size, stored.info.offset)
        return stored._replace(info=start).read().numpy().tobytes()

    def _add_shard(self, path: Path, listed: dict[str, str], taken: set[str] | None = None) -> None:
        with errors_at(path), TensorFile(path) as file:
            for name, info in file.header()[0].items():
                if taken and _module(name) in taken:
                    continue
                if name in self._tensors and name not in listed:
                    raise LagunaError(f"{shown(name)} is also in {self.path(name).name}.")
                if name not in self._tensors or listed[name] == path.name:
                    self._tensors[name] = StoredTensor(path, name, info)


def write_index(model_dir: Path) -> str:
    """Index the shards that are in the folder now."""
    tensors = TensorFolder(model_dir, use_index=False)
    index = {
        "metadata": {"total_size": sum(tensors.info(name).nbytes for name in tensors.names)},
        "weight_map": {name: tensors.path(name).name for name in sorted(tensors.names)},
    }
    return write_json(model_dir / INDEX_NAME, index)


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name


def _read_index(path: Path, present: list[Path]) -> dict[str, str]:
    if not path.exists():
        return {}
    index = read_json(path, INDEX_LIMITS)
    with errors_at(path):
        shards = as_object(index.get("weight_map"), "weight_map")
        if not all(isinstance(shard, str) for shard in shards.values()):
            raise LagunaError("every value of weight_map must be a file name.")
        names = {file.name for file in present}
        if shards and names and names.isdisjoint(shards.values()):
            # Saving a model in one file leaves the index of an earlier save behind.
            if names == {_UNSHARDED_NAME}:
                return {}
            raise LagunaError(
                "none of the shards that this index lists is in the folder; "
                "download them, or delete the index if it is left from other weights."
            )
    return shards
