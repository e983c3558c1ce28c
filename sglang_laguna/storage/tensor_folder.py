"""The safetensors shards of one folder, as one set of tensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, KeysView
from pathlib import Path

import torch
from safetensors import safe_open

from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_object, shown
from sglang_laguna.storage.files import INDEX_LIMITS, errors_at, read_json, write_json
from sglang_laguna.storage.tensor_file import DerivedTensor, StoredTensor, TensorFile, TensorInfo

INDEX_NAME = "model.safetensors.index.json"
_UNSHARDED_NAME = "model.safetensors"
_ONE_OF_A_SET = re.compile(r"-[0-9]+-of-[0-9]+\.safetensors$")
_PART = re.compile(r"\.(rank|slice\.)[0-9]+$")
# What packs leave out, and users add from the source: n-gram tables, MTP layers and towers.
_SEPARABLE = re.compile(r"\.engram\.embed\.|\.ngram_embedding\.|(^|\.)(mtp|visual|vision\w*)\.")
# What lies outside a model's layers, and so may share no root with the rest of its tensors.
_OUTLYING = re.compile("mtp|vis|image|audio|speech|proj|align|merge|local|head|embed|norm")
_MAX_DEPTH = 3  # of subfolders
_SAMPLE_BYTES = 4096


class TensorFolder:
    """Reads every shard's header at once, and tensors on demand. Safe under threads.

    An index chooses the shards, and between two copies of a tensor. With `unlisted`, the files
    that it omits add the modules of which it does not speak.
    """

    def __init__(self, model_dir: Path, use_index: bool = True, unlisted: bool = False) -> None:
        self.model_dir = model_dir
        self.listed = read_index(model_dir) if use_index else {}
        self.shards: list[Path] = []
        self.metadata: dict[Path, dict[str, object]] = {}
        self.skipped: list[str] = []  # why each unlisted file is left out
        self._tensors: dict[str, StoredTensor] = {}
        # The index only chooses among the files that are here: its strings never become paths.
        self._present = present = _shards_in(model_dir, wanted := set(self.listed.values()))
        if wanted and present and wanted.isdisjoint(present):
            # Saving a model in one file leaves the index of an earlier save behind.
            if present.keys() != {_UNSHARDED_NAME}:
                raise LagunaError(
                    f"{model_dir / INDEX_NAME}: none of the shards that this index lists is in the "
                    f"folder, such as {shown(min(wanted))}; download them, or delete the index if "
                    "it is left from other weights."
                )
            self.listed, wanted = {}, set()
        own = wanted or ({_UNSHARDED_NAME} if _UNSHARDED_NAME in present else present.keys())
        for shard, path in present.items():
            if shard in own or not (wanted or unlisted):
                self._add(shard, self._header(path, is_extra=shard not in own))
        # What the index promises in vain, each with its shard's name.
        self.absent = {name: it for name, it in self.listed.items() if name not in self._tensors}
        if unlisted and (extras := [shard for shard in present if shard not in own]):
            self._add_unlisted(extras)
        if not self._tensors:
            raise LagunaError(f"{model_dir}: the folder holds no safetensors weights.")

    def derive(self, tensor: DerivedTensor) -> None:
        """It takes the place of its sources."""
        for source in tensor.sources:
            self._tensors.pop(source.name, None)
        self._tensors[tensor.name] = tensor

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> StoredTensor:
        if (stored := self._tensors.get(name)) is not None:
            return stored
        if name not in self.absent:
            raise LagunaError(f"{self.model_dir}: the tensor {shown(name)} is missing.")
        if (shard := self.absent[name]) in self._present:
            raise LagunaError(
                f"{self._present[shard]}: the tensor {shown(name)} is missing, though the index "
                "puts it here; is this shard from another revision?"
            )
        raise LagunaError(
            f"{self.model_dir}: the shard {shown(shard)} is missing, "
            f"and the index says that it holds {shown(name)}."
        )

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
        return self[name].mapped()

    def stream(self, names: Iterable[str], mapped: bool) -> Iterator[tuple[str, torch.Tensor]]:
        """A shard at a time. Of a `mapped` tensor only the part that is used gets read."""
        by_shard: dict[Path, list[StoredTensor]] = defaultdict(list)
        for name in names:
            by_shard[self.path(name)].append(self[name])
        for path, tensors in by_shard.items():
            with safe_open(path, "pt") as file:
                for it in tensors:
                    is_mapped = mapped and not isinstance(it, DerivedTensor)
                    yield it.name, file.get_tensor(it.name) if is_mapped else it.read()

    def sample(self, name: str) -> bytes:
        """The first bytes of a tensor."""
        return self[name].read_bytes(0, min(self.info(name).nbytes, _SAMPLE_BYTES)).tobytes()

    def _add_unlisted(self, shards: list[str]) -> None:
        taken = {_module(name) for name in (*self.names, *self.absent)} if self.listed else set()
        for shard, header in self._extra_headers(shards):
            new = {name: info for name, info in header.items() if _module(name) not in taken}
            # A shard of another revision, or of the source, must not complete these weights.
            if len(new) < len(header) and _ONE_OF_A_SET.search(shard):
                new = {name: info for name, info in new.items() if _SEPARABLE.search(name)}
            self._add(shard, new)

    def _extra_headers(self, shards: list[str]) -> Iterator[tuple[str, dict[str, TensorInfo]]]:
        """Less the files that hold something else, such as calibration tokens or an adapter."""
        roots = set(map(_root, (*self.names, *self.absent)))
        for shard in shards:
            header = self._header(path := self._present[shard], is_extra=True)
            if any(root in roots or _OUTLYING.search(root) for root in map(_root, header)):
                yield shard, header
            elif header:
                self.skipped.append(f"{path}: none of its tensors is named like this model's.")

    def _header(self, path: Path, is_extra: bool) -> dict[str, TensorInfo]:
        try:
            with errors_at(path), TensorFile(path) as file:
                header, self.metadata[path] = file.header()
        except LagunaError as error:
            if not is_extra:
                raise
            self.skipped.append(str(error))
            return {}
        return header

    def _add(self, shard: str, header: dict[str, TensorInfo]) -> None:
        path, listed, tensors = self._present[shard], self.listed, self._tensors
        if header:
            self.shards.append(path)
        for name, info in header.items():
            chosen = listed.get(name)
            if name in tensors and chosen is None:
                raise LagunaError(f"{path}: {shown(name)} is also in {self.path(name).name}.")
            # Where the chosen shard is missing, another's copy is one that was superseded.
            if chosen in (shard, None) or (name not in tensors and chosen in self._present):
                tensors[name] = StoredTensor(path, name, info)


def read_index(model_dir: Path) -> dict[str, str]:
    """Each tensor's shard, by its relative name."""
    if not (path := model_dir / INDEX_NAME).exists():
        return {}
    index = read_json(path, INDEX_LIMITS)
    with errors_at(path):
        shards = as_object(index.get("weight_map"), "weight_map")
        if not all(isinstance(shard, str) for shard in shards.values()):
            raise LagunaError("every value of weight_map must be a file name.")
    return {name: shard.removeprefix("./") for name, shard in shards.items()}


def has_shards(model_dir: Path) -> bool:
    return bool(
        _shards_in(model_dir, set()) or _shards_in(model_dir, {*read_index(model_dir).values()})
    )


def write_index(model_dir: Path) -> str:
    """Index the shards that are in the folder now."""
    tensors = TensorFolder(model_dir, use_index=False)
    index = {
        "metadata": {"total_size": sum(tensors.info(name).nbytes for name in tensors.names)},
        "weight_map": {name: tensors.path(name).name for name in sorted(tensors.names)},
    }
    return write_json(model_dir / INDEX_NAME, index)


def _shards_in(model_dir: Path, wanted: set[str]) -> dict[str, Path]:
    """By relative name: the folder's own, and those in subfolders that are `wanted`."""
    depths = {0, *(min(shard.count("/"), _MAX_DEPTH) for shard in wanted)}
    found = {
        path.relative_to(model_dir).as_posix(): path
        for depth in depths
        for path in model_dir.glob("[!.]*/" * depth + "[!.]*.safetensors")
    }
    return {name: found[name] for name in sorted(found) if "/" not in name or name in wanted}


def _root(name: str) -> str:
    return name.partition(".")[0]


def _module(name: str) -> str:
    """The same for all the parts in which a matrix may be stored."""
    return _PART.sub("", name.rpartition(".")[0] or name)
