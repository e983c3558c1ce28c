"""What the stages ask of a layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sglang_laguna.convert.settings import PlanSettings, record_of
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.stages.encode import Job
from sglang_laguna.convert.work.folder import Work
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

    @abstractmethod
    def jobs(self, layer: int) -> list[Job]:
        """All that a planned layer needs encoded."""

    @abstractmethod
    def path(self, job: Job) -> Path: ...

    @abstractmethod
    def write(self, job: Job, matrices: list[Exl3Matrix]) -> None:
        """Keep a job's result: one matrix for each of its sides."""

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

    def pending(self, layer: int) -> list[Job]:
        return [job for job in self.jobs(layer) if not self.path(job).exists()]

    def check_written(self, layer: int) -> None:
        for job in self.jobs(layer):
            if self.path(job).exists():
                self.check(job)

    def shard_path(self, number: int, count: int) -> Path:
        return self.out / f"model-{number + 1:05d}-of-{count:05d}.safetensors"

    def unchanged(self, source: Source) -> list[list[str]]:
        """For each layer, and last for the rest: the tensors that are copied as they are."""
        converted, last = set(self.converted), self.spec.num_layers
        names: list[list[str]] = [[] for _ in range(last + 1)]
        for name in source.base.names:
            if source.expert_layer(name) not in converted:
                layer = source.spec.layer_of(name)
                names[last if layer is None else min(layer, last)].append(name)
        return names

    @cached_property
    def converted(self) -> list[int]:
        return self.settings.converted_layers(self.spec)

    def calibration_record(self) -> dict[str, Any]:
        prefixes = read_provenance(self.work).prefixes
        return record_of(self.work.calibration()) | {"prefixes": prefixes}
