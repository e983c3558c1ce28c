"""A checkpoint as a whole: opened, checked, and read a layer at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.biases import read_bias, zero_biases
from sglang_laguna.checkpoint.dense import DenseTrellis
from sglang_laguna.checkpoint.description import quant_method, refuse_uneven_experts
from sglang_laguna.checkpoint.layouts import DESCRIPTION_FILES, choose_opener, ignored_settings
from sglang_laguna.checkpoint.layouts.foreign import refuse_foreign
from sglang_laguna.checkpoint.layouts.layout import Layout, Opener
from sglang_laguna.checkpoint.markers import UNFINISHED_MARKER, refuse_unfinished
from sglang_laguna.checkpoint.placement import WHOLE, Group, Placement
from sglang_laguna.checkpoint.reader import read_group
from sglang_laguna.checkpoint.rows import StoredRows
from sglang_laguna.checkpoint.stored import ExpertForm, is_hot
from sglang_laguna.checkpoint.tables import check_tables
from sglang_laguna.checkpoint.up_scale import (
    UP_SCALE,
    clear_up_scale,
    decide_up_scales,
    forced_up_scale,
    gate_to_up,
)
from sglang_laguna.checkpoint.values import check_values
from sglang_laguna.environment import wants_packed_linears
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Encoding, Trellis
from sglang_laguna.formats.experts import Experts, LayerWeights, layer_of
from sglang_laguna.models.inventory import check_inventory
from sglang_laguna.models.packed_modules import must_decode
from sglang_laguna.models.spec import ModelSpec, model_spec
from sglang_laguna.ops import checks
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.storage.checksum_lists import CHECKSUM_LISTS
from sglang_laguna.storage.checksums import CHECKSUMS_NAME
from sglang_laguna.storage.files import errors_at, read_json
from sglang_laguna.storage.hashes import check_hashes
from sglang_laguna.storage.hub import Snapshot, local_folder
from sglang_laguna.storage.tensor_folder import TensorFolder
from sglang_laguna.storage.threads import in_parallel

DESCRIPTIONS = ("config.json", UNFINISHED_MARKER, CHECKSUMS_NAME, *DESCRIPTION_FILES)
_WITNESSES = 16  # experts


@dataclass(frozen=True)
class Checkpoint:
    layout: Layout
    snapshot: Snapshot | None = None
    # What multiplies the trellis experts' up, in the layers where that had to be decided.
    up_scales: dict[int, int] = field(default_factory=dict)

    @property
    def model_dir(self) -> Path:
        return self.layout.model_dir

    @property
    def config(self) -> dict[str, Any]:
        return self.layout.config

    @property
    def spec(self) -> ModelSpec:
        return self.layout.spec

    @property
    def tensors(self) -> TensorFolder:
        return self.layout.tensors

    @property
    def layers(self) -> list[int]:
        """The hybrid layers, MTP's too. The other sparse layers are left to the stock method."""
        return list(self.layout.forms)

    @property
    def kept_layers(self) -> list[int]:
        return [layer for layer in self.spec.sparse_layers if layer not in self.layout.forms]

    def options(self, layer: int) -> MoeOptions:
        """The model's activation, for callers that have no SGLang class to give it."""
        return MoeOptions(self.spec.activation(layer))

    @cached_property
    def encodings(self) -> frozenset[Encoding]:
        return frozenset().union(*map(self.encodings_in, self.layers))

    @property
    def packed_linears(self) -> dict[str, DenseTrellis]:
        """By module, the trellises outside the experts that today's settings keep packed."""
        dense = self.layout.dense if wants_packed_linears() else {}
        return {module: matrix for module, matrix in dense.items() if not must_decode(module)}

    @property
    def packed_tables(self) -> dict[str, StoredRows]:
        """The same for tables in the row format. A head that is tied to one needs its values."""
        packs_tokens = wants_packed_linears() and not self.spec.ties_head
        return {
            name: it for name, it in self.layout.rows.items() if it.is_ngram_table or packs_tokens
        }

    @property
    def linear_encodings(self) -> frozenset[Trellis]:
        return frozenset().union(*(matrix.encodings for matrix in self.packed_linears.values()))

    def encodings_in(self, layer: int) -> frozenset[Encoding]:
        forms = set(self.forms(layer))
        return frozenset(encoding for form in forms for part in form for encoding in part.encodings)

    def forms(self, layer: int) -> tuple[ExpertForm, ...]:
        """By expert."""
        if layer in self.kept_layers:
            raise LagunaError(f"{self.model_dir}: layer {layer} is a kept layer, not a hybrid one.")
        if layer not in self.layout.forms:
            raise LagunaError(
                f"{self.model_dir}: there is no entry for layer {layer} among the hybrid layers."
            )
        return self.layout.forms[layer]

    def tiers(self, layer: int) -> tuple[list[int], list[int]]:
        """The hot experts and the tail's."""
        hot = [is_hot(form) for form in self.forms(layer)]
        return [e for e, it in enumerate(hot) if it], [e for e, it in enumerate(hot) if not it]

    def check_placement(self, placement: Placement) -> None:
        """Refuse a share that cannot be cut, or that the kernels cannot hold."""
        spec = self.spec
        width = len(replace(placement, tp_rank=0).channels(spec.width))
        sizes = {
            "experts": (len(placement.experts(spec.num_experts)), checks.MAX_EXPERTS),
            "hidden channels": (spec.hidden, checks.MAX_HIDDEN),
            "channels of an expert": (width, checks.MAX_WIDTH),
            "slices of an expert": (-(-self._most_slices // placement.tp_size), checks.MAX_SLICES),
        }
        for what, (size, limit) in sizes.items():
            if size > limit:
                raise LagunaError(
                    f"{self.model_dir}: a rank would hold {size} {what}, "
                    f"but the kernels take up to {limit}."
                )

    def groups(self, layer: int, placement: Placement = WHOLE) -> list[Group]:
        self.check_placement(placement)
        return placement.groups(self.forms(layer), self.spec.width)

    def read_layer(
        self, layer: int, placement: Placement = WHOLE, advance: Callable[[], object] = lambda: None
    ) -> LayerWeights:
        """One rank's share of a layer, on the CPU, by the ids of its slots.

        `advance` is called after each member of a trellis group.
        """
        groups = [
            self.read_group(
                layer, group, placement.ranks, (lambda: None) if group.is_hot else advance
            )
            for group in self.groups(layer, placement)
        ]
        return layer_of(
            len(placement.experts(self.spec.experts_in(layer))), self.spec.hidden, groups
        )

    def read_group(
        self, layer: int, group: Group, ranks: int = 1, advance: Callable[[], object] = lambda: None
    ) -> Experts[Any]:
        experts = read_group(group, partial(self.layout.find, layer), self.spec, ranks, advance)
        scale = 1 if group.is_hot else self.up_scales.get(layer, 1)
        # A power of two changes no mantissa.
        if scale != 1 and not experts.up.svh.mul_(scale).isfinite().all():
            raise LagunaError(
                f"{self.model_dir}: up's scales in layer {layer} overflow when multiplied "
                f"by {scale}; set {UP_SCALE} to 1."
            )
        return experts

    def check_scales(self, layer: int) -> None:
        """Refuse what loading a layer would, reading little more than its scales."""
        experts = range(len(self.forms(layer)))

        def check(number: int) -> None:
            check_values(expert := self.layout.find(layer, number))
            for bias in expert[0].biases:
                read_bias(bias)

        list(in_parallel(check, experts))

    def expert_bytes(self, placement: Placement = WHOLE) -> int:
        """The bytes of the hybrid layers' experts that one rank reads."""
        return sum(self.layer_bytes(layer, placement) for layer in self.layers)

    def layer_bytes(self, layer: int, placement: Placement = WHOLE) -> int:
        spec, groups = self.spec, self.groups(layer, placement)
        biases = (zero_biases(group, spec, "meta") for group in groups if spec.family.biased)
        added = sum(bias.nbytes for pair in biases for bias in pair)
        return sum(group.nbytes(spec.hidden) for group in groups) + added

    @cached_property
    def _most_slices(self) -> int:
        return max((len(form) for forms in self.layout.forms.values() for form in forms), default=1)


def read_config(model_dir: Path, snapshot: Snapshot | None) -> tuple[dict[str, Any], ModelSpec]:
    """Refuses a model or a container that no layout could read."""
    refuse_unfinished(model_dir)
    config_path = model_dir / "config.json"
    if snapshot and not config_path.exists():
        raise LagunaError(
            f"{snapshot.repo}: this revision has no config.json. EXL3 repositories often keep "
            "each rate on a branch of its own; name one with --revision."
        )
    config = read_json(config_path)
    refuse_foreign(model_dir, config, snapshot)
    with errors_at(config_path):
        spec = model_spec(config)
        refuse_uneven_experts(spec.text_config, spec.num_experts)
    return config, spec


def open_checkpoint(
    model_path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
    weights: bool = True,
    layers: Collection[int] | None = None,
    hashes: bool = True,
) -> Checkpoint:
    """Open a folder or a hub id, refusing every fault that its headers and recorded `hashes` show.

    Without `weights`, the experts' forms are those that the descriptions give. `layers` may limit
    the checks to the layers that the caller will read.
    """
    forced_up_scale()
    model_dir, snapshot = local_folder(model_path), None
    if model_dir is None:
        snapshot = Snapshot.open(str(model_path), revision, cache_dir, DESCRIPTIONS)
        model_dir = snapshot.folder
    opener = _opener(model_dir, snapshot)
    if not weights:
        return Checkpoint(_with_ignored_settings(opener.described(), opener), snapshot)
    if snapshot:
        snapshot.fetch_if_possible(CHECKSUM_LISTS)
        opener.fetch(snapshot)
    layout = _with_ignored_settings(opener.open(layers), opener)
    if layers is None:
        layout = _checked_whole(layout)
    if hashes:
        check_hashes(model_dir, layout.files(layers), layout.moved_folders, layout.other_folders)
    return Checkpoint(layout, snapshot, _up_scales(layout, layers))


def open_headers(model_dir: Path) -> Checkpoint:
    """As its shards' headers show it. Its tensors must not be read: they may be holes."""
    forced_up_scale()
    opener = _opener(model_dir, None)
    layout = replace(opener.open_headers(), headers_only=True)
    return Checkpoint(_checked_whole(_with_ignored_settings(layout, opener)))


def _opener(model_dir: Path, snapshot: Snapshot | None) -> Opener:
    config, spec = read_config(model_dir, snapshot)
    return choose_opener(model_dir, config)(model_dir, config, spec)


def _with_ignored_settings(layout: Layout, opener: Opener) -> Layout:
    warnings = [
        f"{name} is ignored: {layout.model_dir} is in the {layout.name} layout, which has no tiers."
        for name in ignored_settings(opener)
    ]
    return replace(layout, notes=[*warnings, *layout.notes])


def _checked_whole(layout: Layout) -> Layout:
    """What only a whole model needs, and not a caller of one layer."""
    is_fp8 = quant_method(layout.other_quantization) == "fp8"
    check_tables(layout.tensors, layout.spec, layout.rows, is_fp8)
    with errors_at(layout.model_dir):
        notes = check_inventory(layout.spec, layout.inventory)
    return replace(layout, notes=[*layout.notes, *notes])


def _up_scales(layout: Layout, layers: Collection[int] | None) -> dict[int, int]:
    """Of a layer that will not be read, a few experts show whether it agrees with the others."""
    ratios = {}
    for layer, forms in layout.forms.items():
        tail = [expert for expert, form in enumerate(forms) if not is_hot(form)]
        if tail and layout.may_divide_up(layer):
            is_read = layers is None or layer in layers
            experts = (layout.find(layer, it) for it in (tail if is_read else tail[:_WITNESSES]))
            found = gate_to_up(experts, layout.spec.width)
            if is_read or clear_up_scale(found):
                ratios[layer] = found
    return decide_up_scales(str(layout.model_dir), ratios)
