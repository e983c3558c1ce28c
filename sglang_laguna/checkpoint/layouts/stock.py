"""Trellis tensors under their modules' names in ordinary shards, as exllamav3 writes them.

An experts-only pack is the same, with everything else left as in its source.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sglang_laguna.checkpoint.dense import find_dense, replaced_names
from sglang_laguna.checkpoint.description import (
    is_exl3,
    quantization_config,
    refuse_online_transforms,
)
from sglang_laguna.checkpoint.float4 import FLOAT4_SUFFIXES, find_float4
from sglang_laguna.checkpoint.kept import check_kept_layer
from sglang_laguna.checkpoint.layouts.layout import Layout
from sglang_laguna.checkpoint.markers import is_our_pack
from sglang_laguna.checkpoint.stored import (
    ExpertForm,
    StoredExpert,
    StoredMatrix,
    StoredSlice,
    even_form,
    form_of,
    is_hot,
    matrix_shapes,
)
from sglang_laguna.checkpoint.trellis import TRELLIS_SUFFIXES, find_trellis, stored_shape
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import CODEBOOKS, MUL1
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec
from sglang_laguna.storage.fields import as_model, as_number, as_word
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.tensor_folder import TensorFolder

_USUAL_BITS = 4  # for dummy weights, where the description gives no number


class _Description(BaseModel):
    non_routed_quantization: dict[str, Any] | None = None


class StockLayout(Layout):
    name = "stock"

    def __init__(self, model_dir: Path, config: dict[str, Any], spec: ModelSpec) -> None:
        super().__init__(model_dir, config, spec)
        self._experts: dict[int, list[StoredExpert]] = {}
        with errors_at(model_dir / "config.json"):
            self.is_ours = is_our_pack(config)
            self._rest = self._described_rest()
            refuse_online_transforms(config, self._rest or {})
        self.forms = self._described_forms()

    @classmethod
    def recognises(cls, model_dir: Path, config: Mapping[str, Any]) -> bool:
        return is_exl3(quantization_config(config))

    @property
    def other_quantization(self) -> dict[str, Any] | None:
        return self._rest

    @property
    def shares_vectors(self) -> bool:
        return self.is_ours

    def may_divide_up(self, layer: int) -> bool:
        return self.spec.family.may_divide_up(layer) and not self.is_ours

    def find(self, layer: int, expert: int) -> StoredExpert:
        return self._experts[layer][expert]

    def open(self, layers: Collection[int] | None) -> None:
        tensors = self.tensors = TensorFolder(self.model_dir, unlisted=True)
        spec = self.spec = self.spec.named_as(tensors)
        by_layer: dict[int | None, list[str]] = defaultdict(list)
        for name in tensors.names:
            tensor = spec.parse(name)
            if tensor and tensor.expert >= spec.num_experts and tensor.layer in spec.sparse_layers:
                raise tensors[name].fault(f"lies beyond config.json's {spec.num_experts} experts.")
            by_layer[tensor.layer if tensor else None].append(name)
        self.forms, known = {}, dict[ExpertForm, ExpertForm]()
        for layer in (*spec.sparse_layers, *spec.draft_layers):
            if experts := self._find_layer(layer, by_layer[layer]):
                self._experts[layer] = experts
                self.forms[layer] = tuple(known.setdefault(f, f) for f in map(form_of, experts))
                del by_layer[layer]
            elif layer in spec.sparse_layers or by_layer[layer]:
                check_kept_layer(tensors, spec, layer)
        if not known or (all(map(is_hot, known)) and not self.is_ours):
            raise LagunaError(
                f"{self.model_dir}: no routed expert is a trellis, though config.json says EXL3."
            )
        for name in tensors.absent:
            tensor = spec.parse(name)
            if tensor is None or tensor.layer not in self.forms:
                tensors.info(name)  # refuses, naming the tensor or its shard
        # Experts of a layer that the config does not have, such as unused MTP, are nobody's.
        kept = [None, *spec.sparse_layers, *spec.draft_layers]
        names = [name for layer in kept for name in by_layer.get(layer, ())]
        names = [name for name in names if not self._is_shared_vector(name)]
        self.dense = find_dense(tensors, spec, names, folded=not self.is_ours)
        replaced = set(replaced_names(self.dense))
        self.other_names = [name for name in names if name not in replaced]
        self._check_other_codes()
        if self.name == StockLayout.name and not self.dense:
            self.name = "experts-only"

    def _find_layer(self, layer: int, names: list[str]) -> list[StoredExpert]:
        """None of them, if the layer is left to the stock method."""
        spec = self.spec
        has_trellis = any(name.endswith(".trellis") for name in names)
        if not has_trellis and not self._find_hot(layer, 0):
            return []
        experts = [self._find_expert(layer, expert) for expert in range(spec.experts_in(layer))]
        for name in names:
            suffix = name.rpartition(".")[2]
            if suffix not in TRELLIS_SUFFIXES and suffix not in FLOAT4_SUFFIXES:
                raise self.tensors[name].fault(
                    "is not part of an expert's matrix; "
                    "expert biases and per-channel input scales are not supported."
                )
        return experts

    def _find_expert(self, layer: int, expert: int) -> StoredExpert:
        found = self._find_tail(layer, expert) or self._find_hot(layer, expert)
        if found:
            return found
        gate = self.spec.matrix_name(layer, expert, "gate")
        if weight := self.tensors.get(f"{gate}.weight"):
            raise weight.fault(
                "is neither NVFP4 nor MXFP4, but other experts of its layer are 4-bit or trellis; "
                "only a whole layer can be left to SGLang's own method."
            )
        promised = (name for name in self.tensors.absent if name.startswith(f"{gate}."))
        self.tensors.info(next(promised, f"{gate}.trellis"))  # refuses, naming it or its shard
        raise AssertionError

    def _find_tail(self, layer: int, expert: int) -> StoredExpert:
        prefixes = [self.spec.matrix_name(layer, expert, name) for name in PROJECTIONS]
        if not any(f"{prefix}.trellis" in self.tensors for prefix in prefixes):
            return ()
        matrices = tuple(find_trellis(self.tensors, prefix) for prefix in prefixes)
        return (self._slice(matrices, self.spec.padded_width),)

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

    def _slice(self, matrices: tuple[StoredMatrix, ...], width: int) -> StoredSlice:
        for matrix, shape in zip(matrices, matrix_shapes(self.spec.hidden, width), strict=True):
            if (found := stored_shape(matrix)) != shape:
                raise matrix.tensors[0].fault(
                    f"maps {found[1]} channels to {found[0]}, not {shape[1]} to {shape[0]}."
                )
        return StoredSlice(width, matrices)

    def _is_shared_vector(self, name: str) -> bool:
        return False

    def _check_other_codes(self) -> None:
        """Without a description, SGLang would copy codes into a 16-bit layer as if weights."""
        codes = self._first_other_codes()
        if codes is None:
            # It is left from a source of which no quantized tensor remains.
            self._rest = None
        elif not self._rest:
            raise codes.fault(
                "is quantized, but config.json does not say how; put the source's "
                "quantization_config under quantization_config.non_routed_quantization."
            )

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
        CODEBOOKS.get(as_word(description.get("codebook")) or "", MUL1),
        float(_USUAL_BITS),
    )
    with suppress(LagunaError):
        bits = as_number(description.get("bits"), "bits")
    return Trellis(min(codebook.rates, key=lambda rate: abs(rate - bits)), codebook)
