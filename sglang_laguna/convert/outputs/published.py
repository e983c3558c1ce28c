"""The published layout: a compacted base with a shard a layer, a tier map, and a file an expert."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sglang_laguna.checkpoint.layouts.published.base import base_fingerprint, stock_guard
from sglang_laguna.checkpoint.layouts.published.tail import (
    open_tail_file,
    slice_count,
    tail_path,
    write_tail_expert,
)
from sglang_laguna.checkpoint.layouts.published.tier_map import (
    LayerPlan,
    TierMap,
    map_name,
    write_tier_map,
)
from sglang_laguna.checkpoint.markers import CONFIG_KEY
from sglang_laguna.convert.jobs import Job, expert_job
from sglang_laguna.convert.outputs.description import config_files
from sglang_laguna.convert.outputs.output import Output, Shard, Tensors
from sglang_laguna.convert.quantizers.trellis import cut_inputs, cut_outputs
from sglang_laguna.convert.settings import record_of
from sglang_laguna.convert.sources.expert import Side
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages.hot import hot_tensors
from sglang_laguna.convert.work.begun import TAIL_FOLDER
from sglang_laguna.convert.work.provenance import read_provenance
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.models.families.laguna import LAGUNA
from sglang_laguna.storage.tensor_folder import TensorFolder


class PublishedOutput(Output):
    @property
    def encoded_folder(self) -> Path:
        return self.out / TAIL_FOLDER

    def expert_jobs(self, layer: int) -> list[Job]:
        split, encoding = self.work.layer(layer).split(), Trellis(self.settings.bits)
        return [
            expert_job(
                self.spec, layer, expert, tuple(Side), encoding, expert not in split.uncalibrated
            )
            for expert in split.tail
        ]

    def path(self, job: Job) -> Path:
        assert job.expert is not None
        return tail_path(self.encoded_folder, self.settings.map_tier, job.layer, job.expert)

    def write(self, job: Job, matrices: list[Exl3Matrix]) -> None:
        """Slices are cut after encoding, so that one makes up for the error of the other."""
        assert job.expert is not None
        slices = slice_count(self.spec.width)
        front, down = cut_outputs(matrices[0], 2 * slices), cut_inputs(matrices[1], slices)
        write = partial(
            write_tail_expert,
            self.path(job),
            job.layer,
            job.expert,
            front[:slices],
            front[slices:],
            down,
            calibrated=job.calibrated,
            conversion_id=self.work.conversion_id(),
        )
        self.digests.write(self.path(job), write)

    def check(self, job: Job) -> None:
        assert job.expert is not None
        bits, identity = self.settings.bits, self.work.conversion_id()
        try:
            file = open_tail_file(self.path(job), self.spec, job.layer, job.expert, bits, identity)
            file.check_scales()
            self.digests.checked(self.path(job))
        except LagunaError as error:
            raise LagunaError(f"{error} Delete it, and it will be encoded again.") from None

    def files(self) -> list[Path]:
        return [self._map_path, *(self.path(it) for n in self.converted for it in self.jobs(n))]

    def other_engines(self) -> list[str]:
        splits = [self.work.layer(layer).split() for layer in self.converted]
        if not any(split.tail for split in splits):
            return ["any engine that loads NVFP4"]
        is_plain = self.settings.map_tier != "custom" and not any(it.uncalibrated for it in splits)
        is_laguna = self.spec.family is LAGUNA
        return ["the vLLM runtime of the published Laguna hybrid"] * (is_plain and is_laguna)

    def shards(self, source: Source) -> list[Shard]:
        """Shards without routed experts go with the first sparse layer."""
        unchanged, sparse = self.unchanged(source), self.spec.sparse_layers
        return [
            Shard(
                self.shard_path(number, len(unchanged)),
                number if number in sparse else sparse[0],
                partial(self._tensors, source, number, names),
            )
            for number, names in enumerate(unchanged)
        ]

    def describe(self, source: Source) -> dict[str, dict[str, Any]]:
        tier_map = self._tier_map()
        fingerprint = base_fingerprint(
            TensorFolder(self.out), source.spec, source.flavour, tier_map
        )
        tier_map = replace(tier_map, base_fingerprint=fingerprint)
        self.digests.write(self._map_path, partial(write_tier_map, self._map_path, tier_map))
        files = config_files(source, self.converted)
        if any(plan.tail for plan in tier_map.layers.values()):
            files["config.json"][CONFIG_KEY] = {"compacted": True}
        return files

    @property
    def _map_path(self) -> Path:
        return self.encoded_folder / map_name(self.settings.map_tier)

    def _tensors(self, source: Source, layer: int, unchanged: list[str]) -> Tensors:
        tensors = {name: source.base.read(name) for name in unchanged}
        if layer not in self.converted:
            return tensors
        # A loader that notices absent experts needs no guard, so its base stays as published.
        if not self.spec.family.counts_experts:
            split = self.work.layer(layer).split()
            plan = LayerPlan(tuple(split.hot), tuple(split.tail), self.settings.bits)
            tensors |= stock_guard(source.spec, source.flavour, TierMap("custom", {layer: plan}))
        return tensors | hot_tensors(source, self.work, layer)

    def _tier_map(self) -> TierMap:
        work, settings = self.work, self.settings
        layers, uncalibrated = {}, {}
        for layer in self.converted:
            split, stats = work.layer(layer).split(), work.layer(layer).stats()
            records = tuple(stats.saliency), tuple(stats.routed_tokens)
            layers[layer] = LayerPlan(tuple(split.hot), tuple(split.tail), settings.bits, *records)
            if split.uncalibrated:
                uncalibrated[str(layer)] = split.uncalibrated
        gate = {
            "passed": True,  # a layer that fails has no split
            "min_routed_tokens": settings.min_routed_tokens,
            "accepted_uncalibrated": uncalibrated,
        }
        origin = {"plan": record_of(settings), "revision": read_provenance(work).revision}
        return TierMap(
            settings.map_tier,
            layers,
            tuple(settings.keep_layers),
            gate,
            calibration=self.calibration_record() | origin,
            conversion_id=work.conversion_id(),
        )
