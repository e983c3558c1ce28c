"""Finding the experts of a base, a tier map and a tail."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.description import quantization_config
from sglang_laguna.checkpoint.float4 import find_nvfp4
from sglang_laguna.checkpoint.kept import check_kept_layer
from sglang_laguna.checkpoint.layouts.layout import LayerRecord, Layout, Opener, sample_expert
from sglang_laguna.checkpoint.layouts.published.base import check_base
from sglang_laguna.checkpoint.layouts.published.settings import (
    TAIL_DIR,
    TIER,
    TIER_MAP,
    Settings,
    missing_tier,
)
from sglang_laguna.checkpoint.layouts.published.tail import (
    TailFile,
    open_tail_file,
    slice_count,
    tail_path,
)
from sglang_laguna.checkpoint.layouts.published.tier_map import (
    TIERS,
    LayerPlan,
    TierMap,
    map_name,
    read_tier_map,
)
from sglang_laguna.checkpoint.layouts.shards import Shards
from sglang_laguna.checkpoint.markers import refuse_unfinished
from sglang_laguna.checkpoint.nvfp4_layouts import (
    MODELOPT,
    MODELOPT_FILE,
    Nvfp4Layout,
    Quantization,
    read_quantization,
)
from sglang_laguna.checkpoint.others import check_scales_are_read, first_codes
from sglang_laguna.checkpoint.stored import ExpertForm, StoredExpert, StoredSlice, even_form, is_hot
from sglang_laguna.checkpoint.tables import restore_tables
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import NVFP4, Trellis
from sglang_laguna.formats.exl3 import ROTATION
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec
from sglang_laguna.storage.checksums import file_digest, read_checksums
from sglang_laguna.storage.fields import wrong
from sglang_laguna.storage.files import errors_at
from sglang_laguna.storage.hub import Snapshot
from sglang_laguna.storage.threads import in_parallel


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PublishedLayout(Layout):
    describes_encodings = True

    map_path: Path
    flavour: Nvfp4Layout
    quantization: Quantization
    tier_map: TierMap
    tail_dir: Path
    # How many tail experts, in each checked layer.
    uncalibrated: Mapping[int, int] = field(default_factory=dict)
    # Taken while a file is checked, since parsing thousands of headers again would be slow.
    tail_samples: Mapping[tuple[int, int], bytes] = field(default_factory=dict)

    @property
    def calibration(self) -> dict[str, Any] | None:
        return self.tier_map.calibration

    def record(self, layer: int) -> LayerRecord:
        plan = self.tier_map.layers[layer]
        return LayerRecord(plan.saliency, plan.routed_tokens, self.uncalibrated.get(layer))

    @property
    def moved_folders(self) -> dict[str, Path]:
        """A setting may also name another conversion's tail, which has another map."""
        recorded = read_checksums(self.model_dir).get(f"tail/{self.map_path.name}")
        return {"tail": self.tail_dir} if recorded in (None, file_digest(self.map_path)) else {}

    @property
    def other_folders(self) -> list[Path]:
        return [self.tail_dir.parent, self.tail_dir]

    def files(self, layers: Collection[int] | None) -> list[Path]:
        return self.shards + [
            tail_path(self.tail_dir, self.tier, layer, expert)
            for layer, plan in self.tier_map.layers.items()
            if layers is None or layer in layers
            for expert in plan.tail
        ]

    def find(self, layer: int, expert: int) -> StoredExpert:
        if not is_hot(self.forms[layer][expert]):
            return self.checked_file(layer, expert).expert
        spec = self.spec
        matrices = (
            find_nvfp4(
                self.tensors,
                spec.matrix_name(layer, expert, name),
                spec.matrix_shape(name),
                self.flavour,
            )
            for name in PROJECTIONS
        )
        return (StoredSlice(spec.width, tuple(matrices)),)

    def tail_in_base(self, layer: int) -> list[int]:
        return [
            expert
            for expert in sorted(self.tier_map.layers[layer].tail)
            if all(
                f"{self.spec.matrix_name(layer, expert, name)}.{self.flavour.scales}"
                in self.tensors
                for name in PROJECTIONS
            )
        ]

    def tail_file(self, layer: int, expert: int) -> TailFile:
        path, bits = (
            tail_path(self.tail_dir, self.tier, layer, expert),
            self.tier_map.layers[layer].bits,
        )
        return open_tail_file(path, self.spec, layer, expert, bits, self.tier_map.conversion_id)

    def checked_file(self, layer: int, expert: int) -> TailFile:
        file, slices = self.tail_file(layer, expert), len(self.forms[layer][expert])
        if len(file.expert) != slices:
            raise LagunaError(
                f"{tail_path(self.tail_dir, self.tier, layer, expert)}: the file has "
                f"{len(file.expert)} slices, but the layer's first has {slices}."
            )
        return file

    def _sample(self, layer: int, expert: int) -> bytes:
        return self.tail_samples.get((layer, expert)) or super()._sample(layer, expert)


class PublishedOpener(Opener):
    description_files = (MODELOPT_FILE, map_name("*"), f"*/{map_name('*')}")
    settings = (TIER, TAIL_DIR, TIER_MAP)

    def __init__(self, model_dir: Path, config: dict[str, Any], spec: ModelSpec) -> None:
        super().__init__(model_dir, config, spec)
        quantization = read_quantization(model_dir, config)
        with errors_at(model_dir / "config.json"):
            if quantization is None:
                raise LagunaError(
                    "there is no quantization_config, but a checkpoint must be EXL3, or a hybrid "
                    "whose base is NVFP4; make one with `sglang-laguna convert`."
                )
            if spec.unusual_experts:
                raise LagunaError(f"the published layout cannot hold {spec.unusual_experts}.")
            if spec.width % ROTATION:
                raise wrong(spec.family.width_key, spec.width, f"a multiple of {ROTATION}")
        settings = self._settings = Settings.from_environment()
        map_path, tail_dir = settings.locate(model_dir)
        refuse_unfinished(tail_dir)
        refuse_unfinished(tail_dir.parent)
        tier_map = read_tier_map(map_path, spec)
        if settings.tier not in (None, tier_map.tier):
            raise LagunaError(
                f"{map_path}: the map is {tier_map.tier}, but {TIER} is {settings.tier}."
            )
        self._described = PublishedLayout(
            name="published",
            model_dir=model_dir,
            config=config,
            spec=spec,
            forms={
                layer: _forms(plan, spec.width, slice_count(spec.width))
                for layer, plan in tier_map.layers.items()
            },
            other_quantization=quantization_config(config),
            tier=tier_map.tier,
            map_path=map_path,
            map_digest=tier_map.fingerprint,
            flavour=quantization.flavour,
            quantization=quantization,
            tier_map=tier_map,
            tail_dir=tail_dir,
        )

    @classmethod
    def recognises(cls, model_dir: Path, config: Mapping[str, Any]) -> bool:
        """Its tail may lie elsewhere, so any other folder gets this layout's refusals."""
        return True

    @classmethod
    def is_meant(cls, model_dir: Path) -> bool:
        return Settings.from_environment().names_tail or bool(Settings().maps(model_dir))

    def fetch(self, snapshot: Snapshot) -> None:
        snapshot.fetch_shards()
        if not self._settings.names_tail:
            snapshot.fetch_folder(self._described.tail_dir / self._described.tier.lower())

    def described(self) -> PublishedLayout:
        return self._described

    def open(self, layers: Collection[int] | None) -> PublishedLayout:
        tier_map = self._described.tier_map
        chosen = [layer for layer in tier_map.layers if layers is None or layer in layers]
        layout = self._with_base(tier_map, chosen)
        for layer in chosen:
            layout = _with_tail(layout, layer)
        return layout

    def open_headers(self) -> PublishedLayout:
        """The tail has thousands of files, and the tier map already gives their sizes."""
        tier_map = self._described.tier_map
        return self._with_base(replace(tier_map, base_fingerprint=None), tier_map.layers)

    def _with_base(self, tier_map: TierMap, layers: Collection[int]) -> PublishedLayout:
        described, shards = self._described, Shards(self.model_dir, self.spec)
        tensors, spec = shards.tensors, shards.spec
        check_base(tensors, spec, described.flavour, tier_map, layers)
        for layer in tier_map.kept_layers:
            check_kept_layer(tensors, spec, layer, shards.names_in(layer))
        others = (it for layer, it in shards.by_layer.items() if layer not in tier_map.layers)
        names = list(chain.from_iterable(others))
        shards.refuse_unknown_experts(tier_map.layers, names)
        shards.restore(names, restore_tables(tensors, spec, {}))
        is_16_bit = first_codes(tensors, spec, names) is None
        check_scales_are_read(tensors, spec, names, described.other_quantization)
        # Some of SGLang's classes name their modules otherwise than a description's list does.
        everything = "*" if described.flavour is MODELOPT else "re:.*"
        return replace(
            described,
            spec=spec,
            unquantized_modules=[everything] if is_16_bit else [],
            other_names=names,
            notes=shards.notes,
            opened=shards,
        )


def _forms(plan: LayerPlan, width: int, slices: int) -> tuple[ExpertForm, ...]:
    forms = dict.fromkeys(plan.hot, even_form(NVFP4, width))
    forms |= dict.fromkeys(plan.tail, even_form(Trellis(plan.bits), width, slices))
    return tuple(forms[expert] for expert in range(len(forms)))


def _with_tail(layout: PublishedLayout, layer: int) -> PublishedLayout:
    """With the layer's files checked. Its first says how many slices they have."""
    plan = layout.tier_map.layers[layer]
    if tail := sorted(plan.tail):
        _require_tail_folder(layout.tail_dir, layout.tier)
        forms = _forms(plan, layout.spec.width, len(layout.tail_file(layer, tail[0]).expert))
        layout = replace(layout, forms={**layout.forms, layer: forms})
    samples = dict(layout.tail_samples)

    def is_calibrated(expert: int) -> bool:
        file = layout.checked_file(layer, expert)
        samples[layer, expert] = sample_expert(file.expert)
        return file.calibrated

    count = list(in_parallel(is_calibrated, tail)).count(False)
    return replace(layout, uncalibrated={**layout.uncalibrated, layer: count}, tail_samples=samples)


def _require_tail_folder(tail_dir: Path, tier: str) -> None:
    """A download of one tier's files may have come with every tier's map."""
    present = [it.lower() for it in TIERS if os.path.isdir(tail_dir / it.lower())]
    if present and (wanted := tier.lower()) not in present:
        raise missing_tier(f"{tail_dir}: there is no {wanted}/ for {tier}", present)
