"""What the stages ask of a layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sglang_laguna.convert.jobs import Job
from sglang_laguna.convert.linears import Linear, nearest_sparse_layer
from sglang_laguna.convert.outputs.digests import Digests
from sglang_laguna.convert.settings import PlanSettings, record_of
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.convert.work.linears import LinearWork
from sglang_laguna.convert.work.provenance import read_provenance
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.models.spec import ModelSpec

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Shard:
    path: Path
    layer: int  # the sparse layer that `--layers` packs it with
    tensors: Callable[[], Tensors]
    encoded_layers: tuple[int, ...] = ()  # those that must be encoded before it can be written


class Output(ABC):
    def __init__(self, out: Path, work: Work, spec: ModelSpec, settings: PlanSettings) -> None:
        self.out, self.work, self.spec, self.settings = out, work, spec, settings
        self.digests, self.linear_files = Digests(out), LinearWork(work, spec)

    @abstractmethod
    def expert_jobs(self, layer: int) -> list[Job]:
        """All that a planned layer needs encoded of its experts."""

    @abstractmethod
    def path(self, job: Job) -> Path: ...

    @abstractmethod
    def write(self, job: Job, matrices: list[Exl3Matrix]) -> None:
        """Keep a job's result: one matrix, or one for each of its sides."""

    @abstractmethod
    def check(self, job: Job) -> None:
        """Refuse a job's file if it is damaged, or was copied in from another conversion."""

    @abstractmethod
    def shards(self, source: Source) -> list[Shard]: ...

    @abstractmethod
    def describe(self, source: Source) -> dict[str, dict[str, Any]]:
        """Write any files of the layout's own, and return the JSON files that describe it."""

    @property
    @abstractmethod
    def encoded_folder(self) -> Path:
        """What the jobs' files lie below."""

    def files(self) -> list[Path]:
        """Those beside the shards and their index that hold or find weights."""
        return []

    def other_engines(self) -> list[str]:
        """Those that load the result, besides ours."""
        return []

    @cached_property
    def linears(self) -> list[Linear]:
        return self.linear_files.planned()

    def jobs(self, layer: int) -> list[Job]:
        """A sparse layer's, and those of the dense layers and the head that go with it."""
        linears = (it for it in self.linears if nearest_sparse_layer(self.spec, it.layer) == layer)
        experts = self.expert_jobs(layer) if layer in self.converted else []
        return experts + [linear.job for linear in linears]

    def pending(self, jobs: Iterable[Job]) -> list[Job]:
        return [job for job in jobs if not self.path(job).exists()]

    def is_encoded(self, layer: int) -> bool:
        is_planned = layer not in self.converted or self.work.layer(layer).split_path.exists()
        return is_planned and not self.pending(self.jobs(layer))

    def check_written(self, layer: int) -> None:
        for job in self.jobs(layer):
            if self.path(job).exists():
                self.check(job)

    def draft_shards(self, source: Source) -> list[Shard]:
        """MTP layers that the source's index omits get a shard outside the numbered ones."""
        drafts = source.unlisted_drafts

        def tensors() -> Tensors:
            return {name: stored.read() for name, stored in drafts.items()}

        shard = Shard(self.out / "model-mtp.safetensors", self.spec.sparse_layers[-1], tensors)
        return [shard] if drafts else []

    def shard_path(self, number: int, count: int) -> Path:
        return self.out / f"model-{number + 1:05d}-of-{count:05d}.safetensors"

    def unchanged(self, source: Source) -> list[list[str]]:
        """For each layer, and last for the rest: the tensors that are copied as they are."""
        converted, last = set(self.converted), self.spec.num_layers
        names: list[list[str]] = [[] for _ in range(last + 1)]
        replaced = {name for linear in self.linears for name in linear.replaced(source.base)}
        for name in source.base.names:
            if source.expert_layer(name) not in converted and name not in replaced:
                layer = source.spec.layer_of(name)
                names[last if layer is None else min(layer, last)].append(name)
        return names

    @cached_property
    def converted(self) -> list[int]:
        return self.settings.converted_layers(self.spec)

    def calibration_record(self) -> dict[str, Any]:
        prefixes = read_provenance(self.work).prefixes
        return record_of(self.work.calibration()) | {"prefixes": prefixes}
