"""Finding the experts of a base, a tier map and a tail."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.description import quantization_config
from sglang_laguna.checkpoint.float4 import find_nvfp4
from sglang_laguna.checkpoint.kept import check_kept_layer
from sglang_laguna.checkpoint.layouts.layout import LayerRecord, Layout, sample_expert
from sglang_laguna.checkpoint.layouts.published.base import check_base
from sglang_laguna.checkpoint.layouts.published.settings import TIER, Settings, missing_tier
from sglang_laguna.checkpoint.layouts.published.tail import (
    TailFile,
    open_tail_file,
    slice_count,
    tail_path,
)
from sglang_laguna.checkpoint.layouts.published.tier_map import (
    TIERS,
    TierMap,
    map_name,
    read_tier_map,
)
from sglang_laguna.checkpoint.markers import refuse_unfinished
from sglang_laguna.checkpoint.nvfp4_layouts import (
    MODELOPT,
    MODELOPT_FILE,
    Nvfp4Layout,
    read_quantization,
)
from sglang_laguna.checkpoint.others import check_scales_are_read, first_codes
from sglang_laguna.checkpoint.stored import StoredExpert, StoredSlice, even_form, is_hot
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


class PublishedLayout(Layout):
    description_files = (MODELOPT_FILE, map_name("*"), f"*/{map_name('*')}")
    describes_encodings = True
    name = "published"
    map_path: Path
    flavour: Nvfp4Layout

    def __init__(self, model_dir: Path, config: dict[str, Any], spec: ModelSpec) -> None:
        super().__init__(model_dir, config, spec)
        quantization = read_quantization(model_dir, config)
        with errors_at(model_dir / "config.json"):
            if quantization is None:
                raise LagunaError(
                    "there is no quantization_config, but a checkpoint must be EXL3, or a hybrid "
                    "whose base is NVFP4; make one with `sglang-laguna convert`."
                )
            if spec.width % ROTATION:
                raise wrong(spec.family.width_key, spec.width, f"a multiple of {ROTATION}")
        self.quantization, self.flavour = quantization, quantization.flavour
        settings = self._settings = Settings.from_environment()
        self.map_path, self.tail_dir = settings.locate(model_dir)
        refuse_unfinished(self.tail_dir)
        refuse_unfinished(self.tail_dir.parent)
        self.tier_map = read_tier_map(self.map_path, spec)
        self.tier, self._map_digest = self.tier_map.tier, self.tier_map.fingerprint
        if settings.tier not in (None, self.tier):
            raise LagunaError(
                f"{self.map_path}: the map is {self.tier}, but {TIER} is {settings.tier}."
            )
        self.forms = {}
        self._rest_is_16_bit = False  # known once open
        self.uncalibrated: dict[int, int] = {}  # how many tail experts, in each checked layer
        # Taken while a file is checked, since parsing thousands of headers again would be slow.
        self._tail_samples: dict[tuple[int, int], bytes] = {}
        for layer in self.tier_map.layers:
            self._set_forms(layer, slice_count(spec.width))

    @classmethod
    def recognises(cls, model_dir: Path, config: Mapping[str, Any]) -> bool:
        """Its tail may lie elsewhere, so any other folder gets this layout's refusals."""
        return True

    @property
    def other_quantization(self) -> dict[str, Any] | None:
        return quantization_config(self.config)

    @property
    def unquantized_modules(self) -> list[str]:
        """Some of SGLang's classes name their modules otherwise than a description's list does."""
        everything = "*" if self.flavour is MODELOPT else "re:.*"
        return [everything] if self._rest_is_16_bit else []

    def ignored_settings(self) -> list[str]:
        return []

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

    def fetch(self, snapshot: Snapshot) -> None:
        snapshot.fetch_shards()
        if not self._settings.names_tail:
            snapshot.fetch_folder(self.tail_dir / self.tier.lower())

    def open(self, layers: Collection[int] | None) -> None:
        chosen = [layer for layer in self.tier_map.layers if layers is None or layer in layers]
        self._open_base(self.tier_map, chosen)
        for layer in chosen:
            self._check_tail(layer)

    def _open_headers(self) -> None:
        """The tail has thousands of files, and the tier map already gives their sizes."""
        self._open_base(replace(self.tier_map, base_fingerprint=None), self.tier_map.layers)

    def _open_base(self, tier_map: TierMap, layers: Collection[int]) -> None:
        self._open_shards()
        tensors, spec, by_layer = self.tensors, self.spec, self._experts_by_layer()
        check_base(tensors, spec, self.flavour, tier_map, layers)
        for layer in tier_map.kept_layers:
            check_kept_layer(tensors, spec, layer, by_layer[layer])
        others = (names for layer, names in by_layer.items() if layer not in tier_map.layers)
        self.other_names = list(chain.from_iterable(others))
        self._refuse_unknown_experts()
        self._restore(restore_tables(tensors, spec))
        self._rest_is_16_bit = first_codes(tensors, spec, self.other_names) is None
        check_scales_are_read(tensors, spec, self.other_names, self.other_quantization)

    def files(self, layers: Collection[int] | None) -> list[Path]:
        return self.shards + [
            tail_path(self.tail_dir, self.tier, layer, expert)
            for layer, plan in self.tier_map.layers.items()
            if layers is None or layer in layers
            for expert in plan.tail
        ]

    def _sample(self, layer: int, expert: int) -> bytes:
        return self._tail_samples.get((layer, expert)) or super()._sample(layer, expert)

    def find(self, layer: int, expert: int) -> StoredExpert:
        if not is_hot(self.forms[layer][expert]):
            return self._checked_file(layer, expert).expert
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

    def _set_forms(self, layer: int, slices: int) -> None:
        plan, width = self.tier_map.layers[layer], self.spec.width
        forms = dict.fromkeys(plan.hot, even_form(NVFP4, width))
        forms |= dict.fromkeys(plan.tail, even_form(Trellis(plan.bits), width, slices))
        self.forms[layer] = tuple(forms[expert] for expert in range(len(forms)))

    def _check_tail(self, layer: int) -> None:
        if tail := sorted(self.tier_map.layers[layer].tail):
            self._require_tail_folder()
            self._set_forms(layer, len(self._file(layer, tail[0]).expert))

        def is_calibrated(expert: int) -> bool:
            file = self._checked_file(layer, expert)
            self._tail_samples[layer, expert] = sample_expert(file.expert)
            return file.calibrated

        self.uncalibrated[layer] = list(in_parallel(is_calibrated, tail)).count(False)

    def _require_tail_folder(self) -> None:
        """A download of one tier's files may have come with every tier's map."""
        present = [tier.lower() for tier in TIERS if os.path.isdir(self.tail_dir / tier.lower())]
        if present and (wanted := self.tier.lower()) not in present:
            raise missing_tier(f"{self.tail_dir}: there is no {wanted}/ for {self.tier}", present)

    def _file(self, layer: int, expert: int) -> TailFile:
        path, bits = (
            tail_path(self.tail_dir, self.tier, layer, expert),
            self.tier_map.layers[layer].bits,
        )
        return open_tail_file(path, self.spec, layer, expert, bits, self.tier_map.conversion_id)

    def _checked_file(self, layer: int, expert: int) -> TailFile:
        file, slices = self._file(layer, expert), len(self.forms[layer][expert])
        if len(file.expert) != slices:
            raise LagunaError(
                f"{tail_path(self.tail_dir, self.tier, layer, expert)}: the file has "
                f"{len(file.expert)} slices, but the layer's first has {slices}."
            )
        return file
