"""Where one model's tables in the row format come from, and which of them stay packed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from sglang_laguna.backend import compat
from sglang_laguna.backend.compat import Hook, Original
from sglang_laguna.backend.packed import packed_tables
from sglang_laguna.backend.rows import PackedRows, decode_stored_rows, gather_from_host, look_up
from sglang_laguna.backend.symbolic import Block, SymbolicWeight, whole
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.rows import StoredRows
from sglang_laguna.formats.linear import LinearWeights, plain_linear
from sglang_laguna.models.needless import is_head
from sglang_laguna.ops.rows import RowDecoder

_NGRAM_TYPE = torch.bfloat16  # of a lookup, whatever the model's


class _Offered:
    """A token embedding that SGLang's loader was given. Any use but a lookup decodes it."""

    def __init__(self, table: StoredRows) -> None:
        self.table, self.is_used = table, False

    def read(self, dtype: torch.dtype) -> LinearWeights:
        return plain_linear(self.decode(torch.device("cpu"), dtype))

    def decode(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        self.is_used = True
        return self.table.decode(device, dtype)


class RowSource:
    """For the model itself, or for its `mtp` layers.

    A token embedding is built as usual, and swapped when SGLang's loader has found its module. An
    n-gram table is too large for that. SGLang builds it as if its codes were 16-bit values, so it
    lies wherever the flags say, and we fill it.
    """

    def __init__(self, checkpoint: Checkpoint, arguments: Any, mtp: bool, is_ours: bool) -> None:
        tables = checkpoint.layout.rows if is_ours else {}
        self.tables = {name: it for name, it in tables.items() if not (mtp and it.is_ngram_table)}
        self._packed = packed_tables(checkpoint, arguments)
        self._offered: dict[str, _Offered] = {}
        self._heads: set[torch.Tensor] = set()  # their parameters
        self._building: StoredRows | None = None
        self._built: list[tuple[Any, StoredRows, torch.device]] = []
        _refuse_staged_draft(self.tables, arguments)

    def weight(self, module: str, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """What SGLang's loader gets for a token embedding."""
        if module not in self._packed:
            return self.tables[module].decode(device, dtype)
        offered = self._offered[module] = _Offered(self.tables[module])
        area = whole(offered.table.shape)
        return SymbolicWeight(module, area, [Block(area, offered)], dtype, device)

    def unused(self) -> list[str]:
        return [f"{module}.weight" for module, it in self._offered.items() if not it.is_used]

    def build_ngrams(self, original: Original, owner: Any, *args: Any, **kwargs: Any) -> None:
        """`owner` hashes the tokens, and has the table."""
        prefix = inspect.signature(original).bind(owner, *args, **kwargs).arguments["prefix"]
        ending = f".layers.{prefix.rpartition('layers.')[2]}.ngram_embedding"
        table = next((it for name, it in self.tables.items() if name.endswith(ending)), None)
        self._building = table
        try:
            original(owner, *args, **kwargs)
        finally:
            self._building = None
        if table:
            owner.ngram_embedding.embedding_dim = table.width
            self._built.append((owner.ngram_embedding, table, torch.empty(0).device))

    def build_embedding(self, original: Original, layer: Any, *sizes: int, **kwargs: Any) -> None:
        if table := self._building:
            rows, width = sizes
            _require_shape(table, (table.hashed_rows(), table.width), (rows, width), exactly=False)
            sizes, kwargs = (rows, table.words), kwargs | {"params_dtype": _NGRAM_TYPE}
        original(layer, *sizes, **kwargs)

    def begin(self, model: torch.nn.Module) -> None:
        """Fill the n-gram tables, before SGLang's loader runs."""
        parameters = model.named_parameters(remove_duplicate=False)
        self._heads = {parameter for name, parameter in parameters if is_head(name)}
        # Nothing else would fill a table that was built as a 16-bit one.
        built = sum(name.endswith(".ngram_embedding") for name, _ in model.named_modules())
        if any(it.is_ngram_table for it in self.tables.values()) and built != len(self._built):
            raise compat.lost_hook(compat.BUILD_NGRAMS)
        for layer, table, device in self._built:
            rows, decoder = _own_rows(layer), RowDecoder(table.read_code(), device)
            codes = layer.weight.data.view(torch.int16)[: len(rows)]
            table.read_into(codes, rows.start)
            if compat.is_in_row_store(layer):
                compat.wrap_lookup(layer, partial(decode_stored_rows, decoder, _NGRAM_TYPE))
            else:
                layer.weight.packed_rows = PackedRows(decoder, codes, rows.start, _NGRAM_TYPE)

    def load_embedding(
        self, original: Original, layer: Any, weight: Any, given: torch.Tensor
    ) -> None:
        """The module's `weight` keeps its type, which SGLang reads, and has no width afterwards."""
        blocks = given.blocks if isinstance(given, SymbolicWeight) else []
        offered = blocks[0].source if len(blocks) == 1 else None
        if not isinstance(offered, _Offered) or weight in self._heads:
            original(layer, weight, given)
            return
        table, rows, device = offered.table, _own_rows(layer), weight.device
        _require_shape(
            table, table.shape, (layer.org_vocab_size, layer.embedding_dim), exactly=True
        )
        weight.data = weight.new_empty(len(weight), 0)
        codes = torch.empty(len(rows), table.words, dtype=torch.int16, device=device)
        table.read_into(codes, rows.start)
        decoder, dtype = RowDecoder(table.read_code(), device), layer.output_dtype or weight.dtype
        weight.packed_rows, offered.is_used = PackedRows(decoder, codes, rows.start, dtype), True


def row_hooks(checkpoint: Checkpoint, building: Callable[[], RowSource | None]) -> dict[str, Hook]:
    """None for a checkpoint without such tables. `building` gives that of the model in hand."""

    def while_building(method: Hook) -> Hook:
        def hook(original: Original, *args: Any, **kwargs: Any) -> Any:
            source = building()
            return (
                method(source, original, *args, **kwargs) if source else original(*args, **kwargs)
            )

        return hook

    tables = checkpoint.layout.rows.values()
    hooks: dict[str, Hook] = {compat.LOOK_UP: look_up} if tables else {}
    if not all(table.is_ngram_table for table in tables):
        hooks[compat.LOAD_EMBEDDING] = while_building(RowSource.load_embedding)
    if any(table.is_ngram_table for table in tables):
        hooks[compat.BUILD_NGRAMS] = while_building(RowSource.build_ngrams)
        hooks[compat.BUILD_EMBEDDING] = while_building(RowSource.build_embedding)
        hooks[compat.GATHER_FROM_HOST] = gather_from_host
    return hooks


def _refuse_staged_draft(tables: Mapping[str, StoredRows], arguments: Any) -> None:
    """The last stage's draft would read the embedding from the shards itself."""
    if arguments.pp_size > 1 and arguments.speculative_algorithm not in (None, "NGRAM"):
        for table in (table for table in tables.values() if not table.is_ngram_table):
            raise table.parts[0].fault(
                "is in the row format, which a draft under --pp-size cannot read: remove "
                "--pp-size or --speculative-algorithm."
            )


def _own_rows(layer: Any) -> range:
    return range(layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index)


def _require_shape(
    table: StoredRows, stored: tuple[int, int], built: tuple[int, int], exactly: bool
) -> None:
    if stored != built and (exactly or stored[0] > built[0] or stored[1] != built[1]):
        raise table.parts[0].fault(
            f"is of a table of {list(stored)}, but config.json makes that {list(built)}: "
            "use the config.json that belongs to these weights."
        )
