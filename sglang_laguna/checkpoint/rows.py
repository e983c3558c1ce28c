"""Token embeddings and n-gram tables in exllamav3's row format."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from sglang_laguna.checkpoint.holes import has_zero_run, hole_in
from sglang_laguna.formats.rows import (
    GROUP,
    MAX_RING,
    RATES,
    NgramRows,
    RowCode,
    TokenRows,
    ring_words,
)
from sglang_laguna.models.needless import is_embedding
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.tensor_file import DerivedTensor, StoredTensor, describe
from sglang_laguna.storage.tensor_folder import TensorFolder

_PART = re.compile(r"\.shard_[0-9]+$")
# An n-gram table's own names for the tensors that say how tokens are hashed, and its source's.
_HASH_NAMES = {
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
    "layer_multipliers": "layer_multipliers",
}
_READ_BYTES = 64 << 20
_DECODED_ROWS = 2048  # at a time
_HOLE_BYTES = 2048  # an aligned run of this length lies in any hole of a 4 KiB page


@dataclass(frozen=True)
class StoredRows:
    parts: tuple[StoredTensor, ...]  # int16 [rows, words], one after the other
    bits: int
    width: int
    vector: StoredTensor  # a token embedding's signs, or an n-gram table's biases
    hashes: Mapping[str, StoredTensor]  # an n-gram table's

    @property
    def is_ngram_table(self) -> bool:
        return bool(self.hashes)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.info.shape[0] for part in self.parts), self.width

    @property
    def words(self) -> int:
        return self.parts[0].info.shape[1]

    @property
    def tensors(self) -> list[StoredTensor]:
        return [*self.parts, self.vector, *self.hashes.values()]

    @property
    def packed_bytes(self) -> int:
        return sum(tensor.info.nbytes for tensor in (*self.parts, self.vector))

    @property
    def decoded_bytes(self) -> int:
        return 2 * self.shape[0] * self.width

    def hashed_rows(self) -> int:
        return int(self.hashes["head_vocab_sizes"].read().sum())

    def read_code(self) -> RowCode:
        """All that decoding needs beside the rows, checked."""
        vector = self.vector.read()
        if not self.is_ngram_table:
            if (vector.abs() != 1).any():
                raise self.vector.fault("must hold only 1 and -1; fetch the file again.")
            return TokenRows(self.bits, self.width, vector)
        if not vector.isfinite().all():
            raise self.vector.fault("is not finite; fetch the file again.")
        offsets = self.hashes["head_offsets"]
        starts, sizes = offsets.read(), self.hashes["head_vocab_sizes"].read()
        if (sizes <= 0).any() or not torch.equal(starts, sizes.cumsum(0) - sizes):
            raise offsets.fault("does not add up to head_vocab_sizes; fetch the file again.")
        if (needed := self.hashed_rows()) > self.shape[0]:
            raise self.parts[-1].fault(
                f"ends its table at {self.shape[0]} rows, but the hash heads have {needed}: "
                "a part is missing."
            )
        return NgramRows(self.bits, vector, starts)

    def read_rows(self, rows: range) -> Iterator[tuple[int, torch.Tensor]]:
        """Runs of the codes of those that exist, each with its first row's number."""
        row_bytes, start = 2 * self.words, 0
        step = _READ_BYTES // row_bytes
        for part in self.parts:
            end = min(rows.stop, start + part.info.shape[0])
            for first in range(max(rows.start, start), end, step):
                count = min(step, end - first)
                data = part.read_bytes((first - start) * row_bytes, count * row_bytes)
                if has_zero_run(data, _HOLE_BYTES):
                    raise hole_in(part)
                codes = torch.from_numpy(data).view(torch.int16).view(count, self.words)
                if not self._scales(codes).isfinite().all():
                    raise part.fault("has a scale that is not finite; fetch the file again.")
                yield first, codes
            start += part.info.shape[0]

    def read_into(self, codes: torch.Tensor, first_row: int) -> None:
        for first, run in self.read_rows(range(first_row, first_row + len(codes))):
            codes[first - first_row :][: len(run)] = run

    def decode(self, device: torch.device | str, dtype: torch.dtype) -> torch.Tensor:
        code = self.read_code().to(device)
        weight = torch.empty(self.shape, dtype=dtype, device=device)
        for first, codes in self.read_rows(range(len(weight))):
            ids = torch.arange(first, first + len(codes), device=device)
            for run, own in zip(codes.split(_DECODED_ROWS), ids.split(_DECODED_ROWS), strict=True):
                weight[own] = code.decode(run.to(device), own).to(dtype)
        return weight

    def _scales(self, codes: torch.Tensor) -> torch.Tensor:
        rings = 1 if self.is_ngram_table else self.vector.info.shape[0]
        return codes[:, :: self.words // rings].view(torch.float16)


def find_rows(
    tensors: TensorFolder, spec: ModelSpec, names: Iterable[str]
) -> dict[str, StoredRows]:
    """By the source's module, the tables that any of `names` belongs to."""
    found: dict[str, list[str]] = defaultdict(list)
    for name in names:
        # A matrix's trellis has three axes.
        if name.endswith(".trellis") and len(tensors.info(name).shape) == 2:
            found[table_module(name)].append(name)
    return {module: _find_table(tensors, spec, module, parts) for module, parts in found.items()}


def table_module(name: str) -> str:
    return _PART.sub("", name.rpartition(".")[0])


def without_rows(names: Iterable[str], tables: Mapping[str, StoredRows]) -> list[str]:
    """Less the tensors of `tables`, and what a converter left beside them of their originals."""
    own = {tensor.name for table in tables.values() for tensor in table.tensors}
    originals = ".weight", ".weight_scale"
    return [
        name
        for name in names
        if name not in own and not (name.endswith(originals) and table_module(name) in tables)
    ]


def restore_hashes(tables: Mapping[str, StoredRows]) -> Iterator[DerivedTensor]:
    """Under their source's names, by which SGLang takes them."""
    for module, table in tables.items():
        for key, stored in table.hashes.items():
            name = f"{module.rpartition('.')[0]}.{_HASH_NAMES[key]}"
            yield DerivedTensor.of(name, *stored.info[:2], [stored], stored.read)


def _find_table(
    tensors: TensorFolder, spec: ModelSpec, module: str, names: list[str]
) -> StoredRows:
    if names != [f"{module}.trellis"]:
        names = [f"{module}.shard_{number}.trellis" for number in range(len(names))]
    parts = tuple(tensors[name] for name in names)
    words = parts[0].info.shape[1]
    for part in parts:
        part.require(torch.int16, (part.info.shape[0], words))
    hashes = {}
    if is_embedding(f"{module}."):
        width, rings, values = spec.model_hidden, -(-spec.model_hidden // GROUP), GROUP
        vector = tensors[f"{module}.signs"].require(torch.float16, (rings, GROUP))
    elif f"{module}.shard_0.weight" in spec.table_tensors:
        vector = tensors[f"{module}.head_bias"]
        dtype, shape = vector.info[:2]
        if dtype != torch.float16 or len(shape) != 2 or not 0 < shape[1] <= MAX_RING:
            raise vector.fault(f"is {describe(dtype, shape)}, but must be float16 [heads, width].")
        width, rings, values = shape[1], 1, shape[1]
        hashes = {key: tensors[f"{module}.{key}"] for key in _HASH_NAMES}
        for key, stored in hashes.items():
            stored.require(torch.int64, shape[:1] if "head" in key else stored.info.shape)
    else:
        raise parts[0].fault(
            "is in exllamav3's row format, which only a token embedding or an n-gram table of "
            "Qwen3.8's kind may have here; use the source model's tensors for it."
        )
    for bits in RATES:
        if (size := ring_words(values, bits)).is_integer() and rings * size == words:
            return StoredRows(parts, bits, width, vector, hashes)
    raise parts[0].fault(f"has rows of {words} words, which hold {width} values at no rate.")
