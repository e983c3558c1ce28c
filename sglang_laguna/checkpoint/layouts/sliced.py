"""Third-party hybrids, whose trellis experts lie in ordinary shards in one slice a TP rank."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from sglang_laguna.checkpoint.description import SLICED_KEY, is_exl3, quantization_config, setting
from sglang_laguna.checkpoint.layouts.stock import StockLayout, nearest_trellis
from sglang_laguna.checkpoint.stored import ExpertForm, StoredExpert, StoredSlice, even_form
from sglang_laguna.checkpoint.trellis import find_trellis, stored_shape
from sglang_laguna.formats.codebooks import THREE_INST
from sglang_laguna.formats.encodings import NVFP4
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.storage.fields import Word, as_model, as_word
from sglang_laguna.storage.files import errors_at, read_json

_BITMAP = "tier_bitmap.json"
_SHARED = "shared_h"  # in the place of an expert's number


class _Description(BaseModel):
    format: Annotated[Literal["exl3-trellis"] | None, BeforeValidator(as_word)] = None
    codebook: Word = None
    tp: Annotated[int, Field(ge=1)] | None = None


class _LayerTiers(BaseModel):
    keep_nvfp4: frozenset[int] = frozenset()
    k: list[float | None] | dict[int, float | None] = Field(default_factory=list)


class SlicedLayout(StockLayout):
    description_files = (_BITMAP,)
    name = "rank-sliced"

    @classmethod
    def recognises(cls, model_dir: Path, config: Mapping[str, Any]) -> bool:
        return bool(setting(config, SLICED_KEY))

    @property
    def other_quantization(self) -> dict[str, Any] | None:
        """Without tensors to tell, ModelOpt's description is taken to be of the experts alone."""
        return None if not self._experts and "quant_algo" in (self._rest or {}) else self._rest

    def _find_tail(self, layer: int, expert: int) -> StoredExpert:
        spec, tensors = self.spec, self.tensors
        # A hot expert may have a trellis copy too.
        if expert in self._tiers(layer).keep_nvfp4 and self._find_hot(layer, expert):
            return ()
        prefixes = [spec.matrix_name(layer, expert, name) for name in PROJECTIONS]

        def is_stored(rank: int) -> bool:
            return any(f"{prefix}.rank{rank}.trellis" in tensors for prefix in prefixes)

        slices = tuple(
            self._find_slice(layer, prefixes, rank) for rank in takewhile(is_stored, count())
        )
        if not slices:
            return super()._find_tail(layer, expert)
        if (width := sum(part.width for part in slices)) < spec.padded_width:
            tensors.info(f"{prefixes[0]}.rank{len(slices)}.trellis")  # refuses, naming it
        if width > spec.padded_width:
            raise (
                slices[-1]
                .matrices[0]
                .tensors[0]
                .fault(
                    f"makes its expert {width} channels wide, but config.json says {spec.width}."
                )
            )
        return slices

    def _find_slice(self, layer: int, prefixes: list[str], rank: int) -> StoredSlice:
        matrices = tuple(
            find_trellis(self.tensors, f"{prefix}.rank{rank}", f"{shared}.rank{rank}")
            for prefix, shared in zip(prefixes, self._shared_prefixes[layer], strict=True)
        )
        # These packs' own loaders go by the description, and exllamav3 by the marker.
        if (codebook := self._description.codebook) not in (None, THREE_INST.name):
            for matrix in matrices:
                if matrix.marker is None:
                    raise matrix.tensors[0].fault(
                        f"has no marker, which means 3inst, but config.json says {codebook}."
                    )
        return self._slice(matrices, stored_shape(matrices[0])[0])

    @cached_property
    def _shared_prefixes(self) -> dict[int, list[str]]:
        spec = self.spec
        return {
            layer: [spec.matrix_name(layer, _SHARED, name) for name in PROJECTIONS]
            for layer in (*spec.sparse_layers, *spec.draft_layers)
        }

    def _is_shared_vector(self, name: str) -> bool:
        return f".experts.{_SHARED}." in name

    @cached_property
    def _description(self) -> _Description:
        with errors_at(self.model_dir / "config.json"):
            return as_model(_Description, setting(self.config, SLICED_KEY), SLICED_KEY)

    @cached_property
    def _bitmap(self) -> dict[int, _LayerTiers]:
        if not (path := self.model_dir / _BITMAP).exists():
            return {}
        entries = read_json(path)
        with errors_at(path):
            return {
                int(key): as_model(_LayerTiers, entry, key)
                for key, entry in entries.items()
                if key.isdecimal() and len(key) < 10
            }

    def _tiers(self, layer: int) -> _LayerTiers:
        return self._bitmap.get(layer, _NO_TIERS)

    def _described_rest(self) -> dict[str, Any] | None:
        description = quantization_config(self.config)
        if is_exl3(description):
            return super()._described_rest()
        return description if isinstance(description, dict) else None

    def _described_forms(self) -> dict[int, tuple[ExpertForm, ...]]:
        spec, description = self.spec, self._description
        usual, width = setting(self.config, SLICED_KEY), spec.padded_width
        slices = (
            description.tp if description.tp and width % (description.tp * ROTATION) == 0 else 1
        )

        def forms(layer: int) -> tuple[ExpertForm, ...]:
            tiers = self._tiers(layer)
            rates = tiers.k if isinstance(tiers.k, dict) else dict(enumerate(tiers.k))
            by_rate = {
                rate: even_form(
                    nearest_trellis(usual | ({"bits": rate} if rate else {})), width, slices
                )
                for rate in {None, *rates.values()}
            }
            hot = even_form(NVFP4, width)
            experts = range(spec.experts_in(layer))
            return tuple(hot if e in tiers.keep_nvfp4 else by_rate[rates.get(e)] for e in experts)

        return {layer: forms(layer) for layer in (*spec.sparse_layers, *spec.draft_layers)}


_NO_TIERS = _LayerTiers()
