"""Trellis tensors under their modules' names in ordinary shards, as exllamav3 writes them.

An experts-only pack is the same, with everything else left as in its source.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sglang_laguna.checkpoint.codebooks import STORAGE_FILE, check_markers, described_codebook
from sglang_laguna.checkpoint.dense import find_dense
from sglang_laguna.checkpoint.description import (
    in_sglangs_words,
    is_exl3,
    quant_method,
    quantization_config,
    refuse_online_transforms,
)
from sglang_laguna.checkpoint.float4 import find_float4
from sglang_laguna.checkpoint.kept import check_kept_layer
from sglang_laguna.checkpoint.layouts.layout import Layout
from sglang_laguna.checkpoint.markers import CONFIG_KEY, is_our_pack
from sglang_laguna.checkpoint.others import check_scales_are_read, first_codes, without_trellises
from sglang_laguna.checkpoint.restored import restore_plain, widen_fp8
from sglang_laguna.checkpoint.stored import (
    ExpertForm,
    StoredExpert,
    StoredSlice,
    even_form,
    form_of,
    is_hot,
    matrices_of,
    matrix_shapes,
)
from sglang_laguna.checkpoint.strays import NEEDLESS, refuse_strays
from sglang_laguna.checkpoint.tables import restore_tables
from sglang_laguna.checkpoint.trellis import TRELLIS_SUFFIXES, find_trellis, stored_shape
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import CODEBOOKS, MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.models.spec import PROJECTIONS, ExpertTensor, ModelSpec
from sglang_laguna.storage.fields import as_model, as_number, as_word
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.hub import Snapshot

_FP8_METHODS = ("fp8", "mxfp8")
_USUAL_BITS = 4  # for dummy weights, where the description gives no number


class _Description(BaseModel):
    non_routed_quantization: dict[str, Any] | None = None


class StockLayout(Layout):
    name = "stock"

    def __init__(self, model_dir: Path, config: dict[str, Any], spec: ModelSpec) -> None:
        super().__init__(model_dir, config, spec)
        self._experts: dict[int, list[StoredExpert]] = {}
        self._restored: list[str] = []  # modules
        self._shared: dict[tuple[int, str], list[tuple[str, str]]] = {}
        with errors_at(model_dir / "config.json"):
            self.is_ours = is_our_pack(config)
            self._rest = in_sglangs_words(self._described_rest())
            refuse_online_transforms(config, self._rest or {})
        self.forms = self._described_forms()

    @classmethod
    def recognises(cls, model_dir: Path, config: Mapping[str, Any]) -> bool:
        return is_exl3(quantization_config(config))

    @property
    def other_quantization(self) -> dict[str, Any] | None:
        return self._rest

    @property
    def unquantized_modules(self) -> list[str]:
        return [*super().unquantized_modules, *self._restored]

    @property
    def shares_vectors(self) -> bool:
        return self.is_ours

    def may_divide_up(self, layer: int) -> bool:
        return self.spec.family.may_divide_up(layer) and not self.is_ours

    def fetch(self, snapshot: Snapshot) -> None:
        snapshot.fetch_if_possible([STORAGE_FILE])
        super().fetch(snapshot)

    def find(self, layer: int, expert: int) -> StoredExpert:
        return self._experts[layer][expert]

    def open(self, layers: Collection[int] | None) -> None:
        marker = self.config.get(CONFIG_KEY) or {}
        self._open_shards(unlisted=True, conversion_id=marker.get("conversion_id"))
        tensors, spec, by_layer = self.tensors, self.spec, self._experts_by_layer()
        self._refuse_absent()
        self.forms, known = {}, dict[ExpertForm, ExpertForm]()
        for layer in (*spec.sparse_layers, *spec.draft_layers):
            if experts := self._find_layer(layer, by_layer[layer]):
                self._experts[layer] = experts
                self.forms[layer] = tuple(known.setdefault(f, f) for f in map(form_of, experts))
                del by_layer[layer]
            elif layer in spec.sparse_layers or by_layer[layer]:
                check_kept_layer(tensors, spec, layer, by_layer[layer])
        if not known or (all(map(is_hot, known)) and not self.is_ours):
            raise LagunaError(
                f"{self.model_dir}: no routed expert is a trellis, though config.json says EXL3."
            )
        # Experts of a layer that the config does not have, such as unused MTP, are nobody's.
        kept = [None, *spec.sparse_layers, *spec.draft_layers]
        shared = {name for vectors in self._shared.values() for pair in vectors for name in pair}
        names = [name for layer in kept for name in by_layer.get(layer, ()) if name not in shared]
        self._take_others(names)
        dense = (part.stored for it in self.dense.values() for part in it.parts)
        experts_matrices = matrices_of(chain.from_iterable(self._experts.values()))
        matrices = (it for it in chain(experts_matrices, dense) if isinstance(it.encoding, Trellis))
        check_markers(matrices, self._described_codebooks(), self.model_dir)
        if self.name == StockLayout.name and not self.dense:
            self.name = "experts-only"

    def _refuse_absent(self) -> None:
        """An index may still list trellises' originals, and copies that a bitmap rules out."""
        for name in self.tensors.absent:
            tensor = self.spec.parse(name)
            if not (tensor and (tensor.suffix in NEEDLESS or self._is_superseded(tensor))):
                self.tensors.info(name)  # refuses, naming the tensor or its shard

    def _is_superseded(self, tensor: ExpertTensor) -> bool:
        prefix = self.spec.matrix_name(tensor.layer, tensor.expert, tensor.projection)
        keeps_hot = self._keeps_hot(tensor.layer, tensor.expert)
        if tensor.suffix.rpartition(".")[2] in TRELLIS_SUFFIXES:
            return bool(keeps_hot)
        trellises = f"{prefix}.trellis", f"{prefix}.rank0.trellis"
        return not keeps_hot and any(name in self.tensors for name in trellises)

    def _take_others(self, names: list[str]) -> None:
        tensors, spec = self.tensors, self.spec
        self.dense = find_dense(tensors, spec, names, folded=not self.is_ours)
        self.other_names = without_trellises(tensors, names, self.dense)
        self._refuse_unknown_experts()
        self._restore(restore_tables(tensors, spec))
        if not self.is_ours:
            general = quantization_config(self.config)
            by_exllamav3 = bool(self.dense) and is_exl3(general) and "version" in general
            self._restored = self._restore(
                restore_plain(tensors, spec, self.other_names, folded=by_exllamav3)
            )
        if not self._rest or quant_method(self._rest) in _FP8_METHODS:
            self._restored += self._restore(widen_fp8(tensors, self.other_names))
        codes = first_codes(tensors, spec, self.other_names)
        if codes is None:
            # The description is left from a source of which no quantized tensor remains.
            self._rest = None
        elif not self._rest:
            # SGLang would copy the codes into a 16-bit layer as if they were weights.
            raise codes.fault(
                "is quantized, but config.json does not say how; put the source's "
                "quantization_config under quantization_config.non_routed_quantization."
            )
        check_scales_are_read(tensors, spec, self.other_names, self._rest)

    def _find_layer(self, layer: int, names: list[str]) -> list[StoredExpert]:
        """None of them, if the layer is left to the stock method."""
        spec = self.spec
        has_trellis = any(name.endswith(".trellis") for name in names)
        if not has_trellis and not self._find_hot(layer, 0):
            return []
        experts = [self._find_expert(layer, expert) for expert in range(spec.experts_in(layer))]
        refuse_strays(self.tensors, spec, experts, names)
        return experts

    def _find_expert(self, layer: int, expert: int) -> StoredExpert:
        keeps_hot = self._keeps_hot(layer, expert)
        if keeps_hot and (hot := self._find_hot(layer, expert)):
            return hot
        if tail := self._find_tail(layer, expert):
            if keeps_hot is None:
                self._refuse_two_forms(layer, expert, tail[0].matrices[0].tensors[0].name)
            return tail
        if hot := self._find_hot(layer, expert):
            return hot
        gate = self.spec.matrix_name(layer, expert, "gate")
        if weight := self.tensors.get(f"{gate}.weight"):
            raise weight.fault(
                "is neither NVFP4 nor MXFP4, but other experts of its layer are 4-bit or trellis; "
                "only a whole layer can be left to SGLang's own method."
            )
        raise LagunaError(f"{self.model_dir}: the tensor '{gate}.trellis' is missing.")

    def _keeps_hot(self, layer: int, expert: int) -> bool | None:
        """Which of two forms is meant, if a description says so."""
        return None

    def _refuse_two_forms(self, layer: int, expert: int, trellis: str) -> None:
        """Unless the index has chosen the trellis, either might be a stale copy."""
        listed = self.tensors.listed
        for matrix in matrices_of([self._find_hot(layer, expert)]):
            if matrix.tensors[0].name in listed or trellis not in listed:
                raise matrix.tensors[0].fault(
                    f"is {matrix.encoding}, but its expert is a trellis too, and no "
                    "tier_bitmap.json says which is meant; fetch the whole pack again."
                )

    def _find_tail(self, layer: int, expert: int) -> StoredExpert:
        prefixes = [self.spec.matrix_name(layer, expert, name) for name in PROJECTIONS]
        if not any(f"{prefix}.trellis" in self.tensors for prefix in prefixes):
            return ()
        return (self._find_slice(layer, prefixes, "", self.spec.padded_width),)

    def _find_slice(
        self, layer: int, prefixes: list[str], ending: str, width: int | None = None
    ) -> StoredSlice:
        """`ending` follows each matrix's name. Without a `width`, the slice has its gate's."""
        matrices = tuple(
            find_trellis(self.tensors, prefix + ending, shared)
            for prefix, shared in zip(prefixes, self._shared_vectors(layer, ending), strict=True)
        )
        width = width or stored_shape(matrices[0])[0]
        for matrix, shape in zip(matrices, matrix_shapes(self.spec.hidden, width), strict=True):
            if (found := stored_shape(matrix)) != shape:
                raise matrix.tensors[0].fault(
                    f"maps {found[1]} channels to {found[0]}, not {shape[1]} to {shape[0]}."
                )
        return StoredSlice(width, matrices)

    def _shared_vectors(self, layer: int, ending: str) -> list[tuple[str, str]]:
        """By projection, the names that a hidden-side vector has if a layer stores it once."""
        if (names := self._shared.get((layer, ending))) is None:
            spec, r7 = self.spec, f"{self.spec.experts_module(layer)}.r7_shared"
            gate, up, down = (spec.matrix_name(layer, "shared_h", it) for it in PROJECTIONS)
            names = self._shared[layer, ending] = [
                (f"{gate}{ending}.suh", f"{r7}.gate_up_suh"),
                (f"{up}{ending}.suh", f"{r7}.gate_up_suh"),
                (f"{down}{ending}.svh", f"{r7}.down_svh"),
            ]
        return names

    def _find_hot(self, layer: int, expert: int) -> StoredExpert:
        spec = self.spec
        prefixes = {name: spec.matrix_name(layer, expert, name) for name in PROJECTIONS}
        found = [find_float4(self.tensors, prefixes[p], spec.matrix_shape(p)) for p in PROJECTIONS]
        matrices = tuple(filter(None, found))
        if not matrices:
            return ()
        if len(matrices) < len(found) or len({matrix.encoding for matrix in matrices}) > 1:
            raise (
                matrices[0]
                .tensors[0]
                .fault(f"is {matrices[0].encoding}, but its expert has a matrix that is not.")
            )
        return (StoredSlice(spec.padded_width, matrices),)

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
        form = even_form(nearest_trellis(description), spec.padded_width)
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
