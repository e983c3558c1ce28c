"""Trellis tensors under their modules' names in ordinary shards, as exllamav3 writes them.

An experts-only pack is the same, with everything else left as in its source.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from sglang_laguna.checkpoint.codebooks import STORAGE_FILE, check_markers, described_codebook
from sglang_laguna.checkpoint.dense import DenseTrellis, find_dense
from sglang_laguna.checkpoint.description import (
    in_sglangs_words,
    is_exl3,
    quant_method,
    quantization_config,
    refuse_online_transforms,
)
from sglang_laguna.checkpoint.kept import check_kept_layer
from sglang_laguna.checkpoint.layouts.experts import ExpertFinder
from sglang_laguna.checkpoint.layouts.layout import Layout, Opener
from sglang_laguna.checkpoint.layouts.shards import Shards
from sglang_laguna.checkpoint.markers import CONFIG_KEY, is_our_pack
from sglang_laguna.checkpoint.others import check_scales_are_read, first_codes, without_trellises
from sglang_laguna.checkpoint.restored import restore_plain, widen_fp8
from sglang_laguna.checkpoint.rows import StoredRows, find_rows, without_rows
from sglang_laguna.checkpoint.stored import (
    ExpertForm,
    StoredExpert,
    even_form,
    form_of,
    is_hot,
    matrices_of,
)
from sglang_laguna.checkpoint.tables import restore_tables
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import CODEBOOKS, MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.fields import as_model, as_number, as_word
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.hub import Snapshot

_FP8_METHODS = ("fp8", "mxfp8")
_USUAL_BITS = 4  # for dummy weights, where the description gives no number


class _Description(BaseModel):
    non_routed_quantization: dict[str, Any] | None = None


class _Others(NamedTuple):
    """What lies outside the hybrid experts."""

    dense: dict[str, DenseTrellis]
    rows: dict[str, StoredRows]
    names: list[str]
    restored: list[str]  # modules
    quantization: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class StockLayout(Layout):
    experts: Mapping[int, Sequence[StoredExpert]] = field(default_factory=dict)  # by layer

    @property
    def shares_vectors(self) -> bool:
        return self.is_ours

    def may_divide_up(self, layer: int) -> bool:
        return self.spec.family.may_divide_up(layer) and not self.is_ours

    def find(self, layer: int, expert: int) -> StoredExpert:
        return self.experts[layer][expert]


class StockOpener(Opener):
    name = "stock"
    name_without_linears = "experts-only"

    def __init__(self, model_dir: Path, config: dict[str, Any], spec: ModelSpec) -> None:
        super().__init__(model_dir, config, spec)
        with errors_at(model_dir / "config.json"):
            self._is_ours = is_our_pack(config)
            self._rest = in_sglangs_words(self._described_rest())
            refuse_online_transforms(config, self._rest or {})
        self._forms = self._described_forms()

    @classmethod
    def recognises(cls, model_dir: Path, config: Mapping[str, Any]) -> bool:
        return is_exl3(quantization_config(config))

    def fetch(self, snapshot: Snapshot) -> None:
        snapshot.fetch_if_possible([STORAGE_FILE])
        super().fetch(snapshot)

    def described(self) -> StockLayout:
        return StockLayout(
            name=self.name,
            model_dir=self.model_dir,
            config=self.config,
            spec=self.spec,
            forms=self._forms,
            other_quantization=self._rest,
            is_ours=self._is_ours,
        )

    def open(self, layers: Collection[int] | None) -> StockLayout:
        conversion_id = (self.config.get(CONFIG_KEY) or {}).get("conversion_id")
        shards = Shards(self.model_dir, self.spec, unlisted=True, conversion_id=conversion_id)
        spec, finder = shards.spec, self._finder(shards)
        finder.refuse_absent()
        experts = {}
        # Experts of a layer that the config does not have, such as unused MTP, are nobody's.
        names = list(shards.names_in(None))
        for layer in (*spec.sparse_layers, *spec.draft_layers):
            stored = shards.names_in(layer)
            if found := finder.find_layer(layer, stored):
                experts[layer] = found
            elif layer in spec.sparse_layers or stored:
                check_kept_layer(shards.tensors, spec, layer, stored)
                names += stored
        known: dict[ExpertForm, ExpertForm] = {}
        forms = {
            layer: tuple(known.setdefault(form, form) for form in map(form_of, found))
            for layer, found in experts.items()
        }
        if not known or (all(map(is_hot, known)) and not self._is_ours):
            raise LagunaError(
                f"{self.model_dir}: no routed expert is a trellis, though config.json says EXL3."
            )
        shared = finder.shared_names
        others = self._others(shards, forms, [name for name in names if name not in shared])
        dense = (part.stored for it in others.dense.values() for part in it.parts)
        experts_matrices = matrices_of(chain.from_iterable(experts.values()))
        matrices = (it for it in chain(experts_matrices, dense) if isinstance(it.encoding, Trellis))
        check_markers(matrices, self._described_codebooks(), self.model_dir)
        return replace(
            self.described(),
            name=self.name if others.dense else self.name_without_linears,
            spec=spec,
            forms=forms,
            experts=experts,
            other_quantization=others.quantization,
            unquantized_modules=[*others.dense, *others.rows, *others.restored],
            dense=others.dense,
            rows=others.rows,
            other_names=others.names,
            notes=shards.notes,
            opened=shards,
        )

    def _finder(self, shards: Shards) -> ExpertFinder:
        return ExpertFinder(self.model_dir, shards.tensors, shards.spec)

    def _others(self, shards: Shards, layers: Collection[int], names: list[str]) -> _Others:
        tensors, spec, rest = shards.tensors, shards.spec, self._rest
        rows = find_rows(tensors, spec, names)
        names = without_rows(names, rows)
        dense = find_dense(tensors, spec, names, folded=not self._is_ours)
        names, restored = without_trellises(tensors, names, dense), []
        shards.refuse_unknown_experts(layers, names)
        shards.restore(names, restore_tables(tensors, spec, rows))
        if not self._is_ours:
            general = quantization_config(self.config)
            by_exllamav3 = bool(dense) and is_exl3(general) and "version" in general
            restored += shards.restore(
                names, restore_plain(tensors, spec, names, folded=by_exllamav3)
            )
        if not rest or quant_method(rest) in _FP8_METHODS:
            restored += shards.restore(names, widen_fp8(tensors, names))
        codes = first_codes(tensors, spec, names)
        if codes is None:
            # The description is left from a source of which no quantized tensor remains.
            rest = None
        elif not rest:
            # SGLang would copy the codes into a 16-bit layer as if they were weights.
            raise codes.fault(
                "is quantized, but config.json does not say how; put the source's "
                "quantization_config under quantization_config.non_routed_quantization."
            )
        check_scales_are_read(tensors, spec, names, rest)
        return _Others(dense, rows, names, restored, rest)

    def _descriptions(self) -> list[object]:
        """Those that may speak of the trellises."""
        return [quantization_config(self.config)]

    def _described_codebooks(self) -> set[str]:
        found = (described_codebook(it) for it in self._descriptions() if isinstance(it, dict))
        return set(filter(None, found))

    def _described_rest(self) -> dict[str, Any] | None:
        description = quantization_config(self.config)
        return as_model(_Description, description, "quantization_config").non_routed_quantization

    def _described_forms(self) -> dict[int, tuple[ExpertForm, ...]]:
        spec, description = self.spec, quantization_config(self.config)
        form = even_form(nearest_trellis(description), spec.padded_width, 1, len(spec.projections))
        drafts = () if as_word(description.get("mtp_experts")) == "source" else spec.draft_layers
        return {layer: (form,) * spec.experts_in(layer) for layer in (*spec.sparse_layers, *drafts)}


def nearest_trellis(description: Mapping[str, Any]) -> Trellis:
    """A description's `bits` is a mean, or a word such as `mixed`."""
    codebook, bits = (
        CODEBOOKS.get(described_codebook(description) or "", MUL1),
        float(_USUAL_BITS),
    )
    with suppress(LagunaError):
        bits = as_number(description.get("bits"), "bits")
    return Trellis(min(codebook.rates, key=lambda rate: abs(rate - bits)), codebook)
