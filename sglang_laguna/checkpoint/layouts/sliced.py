"""Third-party hybrids, whose trellis experts lie in ordinary shards in one slice a TP rank."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from sglang_laguna.checkpoint.codebooks import described_codebook
from sglang_laguna.checkpoint.description import (
    SLICED_KEY,
    is_exl3,
    quant_method,
    quantization_config,
    setting,
)
from sglang_laguna.checkpoint.layouts.experts import ExpertFinder
from sglang_laguna.checkpoint.layouts.shards import Shards
from sglang_laguna.checkpoint.layouts.stock import StockLayout, StockOpener, nearest_trellis
from sglang_laguna.checkpoint.stored import ExpertForm, StoredExpert, even_form
from sglang_laguna.formats.encodings import NVFP4
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.storage.fields import as_model, as_word
from sglang_laguna.storage.files import errors_at, read_json

_BITMAP = "tier_bitmap.json"
_SELECTIVE = re.compile(r"exl3_selective_tp[0-9]+")
_UNSLICED_KEY = "r7_routed_experts"  # describes those of a pack's layers that have no slices


class _Description(BaseModel):
    format: Annotated[Literal["exl3-trellis"] | None, BeforeValidator(as_word)] = None
    tp: Annotated[int, Field(ge=1)] | None = None


class _LayerTiers(BaseModel):
    keep_nvfp4: frozenset[int] | None = None
    k: list[float | None] | dict[int, float | None] = Field(default_factory=list)


class _SliceFinder(ExpertFinder):
    def __init__(
        self, model_dir: Path, shards: Shards, keeps_hot: Callable[[int, int], bool | None]
    ) -> None:
        super().__init__(model_dir, shards.tensors, shards.spec)
        self._bitmap_keeps_hot = keeps_hot

    def _keeps_hot(self, layer: int, expert: int) -> bool | None:
        return self._bitmap_keeps_hot(layer, expert)

    def _find_tail(self, layer: int, expert: int) -> StoredExpert:
        spec, tensors = self.spec, self.tensors
        prefixes = [spec.matrix_name(layer, expert, name) for name in spec.projections]

        def is_stored(rank: int) -> bool:
            return any(f"{prefix}.rank{rank}.trellis" in tensors for prefix in prefixes)

        slices = tuple(
            self._find_slice(layer, prefixes, f".rank{rank}")
            for rank in takewhile(is_stored, count())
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


class SlicedOpener(StockOpener):
    description_files = (_BITMAP,)
    name = name_without_linears = "rank-sliced"

    @classmethod
    def recognises(cls, model_dir: Path, config: Mapping[str, Any]) -> bool:
        return bool(_sliced_description(config))

    def described(self) -> StockLayout:
        """Without tensors to tell, ModelOpt's description is taken to be of the experts alone."""
        layout = super().described()
        is_modelopt = "quant_algo" in (layout.other_quantization or {})
        return replace(layout, other_quantization=None) if is_modelopt else layout

    def _finder(self, shards: Shards) -> ExpertFinder:
        return _SliceFinder(self.model_dir, shards, self._keeps_hot)

    def _keeps_hot(self, layer: int, expert: int) -> bool | None:
        hot = self._tiers(layer).keep_nvfp4
        return None if hot is None else expert in hot

    def _descriptions(self) -> list[object]:
        general = quantization_config(self.config)
        unsliced = general.get(_UNSLICED_KEY) if isinstance(general, dict) else None
        return [general, unsliced, _sliced_description(self.config)]

    @cached_property
    def _description(self) -> _Description:
        with errors_at(self.model_dir / "config.json"):
            return as_model(_Description, _sliced_description(self.config), SLICED_KEY)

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
        if is_exl3(description) or _is_selective(description):
            return super()._described_rest()
        return description if isinstance(description, dict) else None

    def _described_forms(self) -> dict[int, tuple[ExpertForm, ...]]:
        spec, description = self.spec, self._description
        usual, width = _sliced_description(self.config), spec.padded_width
        slices = (
            description.tp if description.tp and width % (description.tp * ROTATION) == 0 else 1
        )

        matrices = len(spec.projections)

        def forms(layer: int) -> tuple[ExpertForm, ...]:
            tiers = self._tiers(layer)
            rates = tiers.k if isinstance(tiers.k, dict) else dict(enumerate(tiers.k))
            by_rate = {
                rate: even_form(
                    nearest_trellis(usual | ({"bits": rate} if rate else {})),
                    width,
                    slices,
                    matrices,
                )
                for rate in {None, *rates.values()}
            }
            hot = even_form(NVFP4, width, 1, matrices)
            experts = range(spec.experts_in(layer))
            return tuple(
                hot if self._keeps_hot(layer, e) else by_rate[rates.get(e)] for e in experts
            )

        return {layer: forms(layer) for layer in (*spec.sparse_layers, *spec.draft_layers)}


_NO_TIERS = _LayerTiers()


def _is_selective(quantization: object) -> bool:
    return _SELECTIVE.fullmatch(quant_method(quantization) or "") is not None


def _sliced_description(config: Mapping[str, Any]) -> Any:
    """In the words of `SLICED_KEY`, wherever the pack's maker put it."""
    general = quantization_config(config)
    if (usual := setting(config, SLICED_KEY)) or not isinstance(general, dict):
        return usual
    if _is_selective(general):
        return {
            "bits": general.get("trellis_k"),
            "codebook": described_codebook(general),
            "tp": general.get("tensor_parallel_size"),
        }
    return general.get(_UNSLICED_KEY)
