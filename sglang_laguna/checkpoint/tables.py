"""N-gram tables, which are so large that packs leave them out or keep them in a file apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from math import prod

import torch

from sglang_laguna.checkpoint.rows import StoredRows, restore_hashes, table_module
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.fields import as_integer, as_word
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_file import DerivedTensor, StoredTensor, describe
from sglang_laguna.storage.tensor_folder import TensorFolder

_PART = ".shard_"
_STEP_KEY, _USUAL_STEP = "make_ngram_vocab_size_divisible_by", 128
_FP8 = torch.float8_e4m3fn
_PART_TYPES = (torch.bfloat16, torch.float16, torch.float32, _FP8)


def restore_tables(
    tensors: TensorFolder, spec: ModelSpec, packed: Mapping[str, StoredRows]
) -> Iterator[DerivedTensor]:
    """SGLang takes a table only in parts, and its scale only as a list of one."""
    yield from restore_hashes(packed)
    for module, names in _parted_tables(spec, packed).items():
        whole = tensors.get(f"{module}.weight")
        if whole and len(whole.info.shape) == 2 and not any(name in tensors for name in names):
            yield from _cut(whole, names)
        scale = tensors.get(f"{module}.weight_scale")
        if scale and scale.info.shape != (1,):
            if prod(scale.info.shape) != 1:
                raise scale.fault("must be one number for the whole table.")
            one = scale._replace(info=scale.info._replace(shape=(1,)))
            yield DerivedTensor.of(one.name, one.info.dtype, (1,), [one], one.read)


def check_tables(
    tensors: TensorFolder, spec: ModelSpec, packed: Mapping[str, StoredRows], is_fp8_model: bool
) -> None:
    """SGLang would serve whatever lay in a missing table's memory, and cast one of another type."""
    for name, dtype in spec.table_tensors.items():
        if table_module(name) in packed:
            continue
        if (stored := tensors.get(name)) is None:
            raise LagunaError(
                f"{tensors.model_dir}: the n-gram table's tensor {name} is missing. Some packs "
                "leave the tables out: add the source model's shards that hold them to the folder."
            )
        stored.require(dtype or stored.info.dtype, stored.info.shape)
    asked = as_word(spec.text_config.get("ple_embedding_dtype"))
    for module, names in _parted_tables(spec, packed).items():
        parts = [tensors[name] for name in names]
        _check_rows(parts, _hashed_rows(tensors, spec, module))
        first, scale = parts[0], f"{module}.weight_scale"
        if first.info.dtype == _FP8 and scale not in tensors:
            raise first.fault(f"is FP8, but its table's scale {scale} is missing.")
        if first.info.dtype != _FP8 and (is_fp8_model or asked == "float8_e4m3fn"):
            raise first.fault(
                "is not FP8, but SGLang would round it to that, unscaled, by config.json's "
                "ple_embedding_dtype or FP8 description; use the source model's table."
            )


def _parted_tables(spec: ModelSpec, packed: Container[str]) -> dict[str, list[str]]:
    """By module, the names of the parts of each that SGLang loads."""
    tables = defaultdict(list)
    for name in (name for name in spec.table_tensors if _PART in name):
        tables[table_module(name)].append(name)
    return {module: names for module, names in tables.items() if module not in packed}


def _part_rows(rows: int, parts: int) -> list[range]:
    """As SGLang places them."""
    size = -(-rows // parts)
    return [range(rows)[at * size : (at + 1) * size] for at in range(parts)]


def _cut(whole: StoredTensor, names: list[str]) -> Iterator[DerivedTensor]:
    dtype, (count, width), _, offset = whole.info
    row_bytes = width * dtype.itemsize
    for name, rows in zip(names, _part_rows(count, len(names)), strict=True):
        shape, start = (len(rows), width), offset + rows.start * row_bytes
        info = whole.info._replace(shape=shape, nbytes=len(rows) * row_bytes, offset=start)
        part = whole._replace(info=info)
        yield DerivedTensor.of(
            name, dtype, shape, [part], part.mapped if info.nbytes else part.read
        )


def _hashed_rows(tensors: TensorFolder, spec: ModelSpec, module: str) -> int:
    """By the sizes of the table's hash heads, or 0 if the checkpoint does not give them."""
    sizes = tensors.get(f"{module.rpartition('.')[0]}.ngram_heads_vocab_sizes")
    if sizes is None or sizes.info.dtype != torch.int64:
        return 0
    with errors_at(tensors.model_dir / "config.json"):
        step = as_integer(spec.text_config.get(_STEP_KEY, _USUAL_STEP), _STEP_KEY, 1, 1 << 30)
    return max(0, -(-int(sizes.read().sum()) // step) * step)


def _check_rows(parts: list[StoredTensor], rows: int) -> None:
    """SGLang copies each part to where it should start, whatever its length."""
    dtype, shape = parts[0].info[:2]
    if dtype not in _PART_TYPES or len(shape) != 2:
        raise parts[0].fault(f"is {describe(dtype, shape)}, but must be a 16-bit or E4M3 table.")
    rows = rows or sum(part.info.shape[0] for part in parts if part.info.shape)
    for part, held in zip(parts, _part_rows(rows, len(parts)), strict=True):
        part.require(dtype, (len(held), shape[1]))
