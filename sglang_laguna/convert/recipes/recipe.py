"""What a run asks of its recipe."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch

from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.outputs.output import Output
from sglang_laguna.convert.settings import PlanSettings
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.convert.work.folder import Work
from sglang_laguna.models.spec import ModelSpec


class Recipe(ABC):
    layout: ClassVar[type[Output]]
    tail_is_in_shards: ClassVar[bool]
    passes: ClassVar[float]  # how many forward passes its calibration costs

    def __init__(
        self,
        out: Path,
        work: Work,
        spec: ModelSpec,
        settings: PlanSettings,
        chosen: list[int],
        is_one_stage: bool,
    ) -> None:
        """`chosen` are the sparse layers that the run is about."""
        self.work, self.spec, self.settings = work, spec, settings
        self.chosen, self.is_one_stage = chosen, is_one_stage
        self.output = self.layout(out, work, spec, settings)

    @cached_property
    def layers(self) -> list[int]:
        return [n for n in self.settings.converted_layers(self.spec) if n in self.chosen]

    @cached_property
    def split_layers(self) -> list[int]:
        return [n for n in self.settings.split_layers(self.spec) if n in self.chosen]

    def encodes(self, linear: Linear, source: Source) -> bool:
        return linear.layer not in self.settings.keep_layers

    @abstractmethod
    def check_model(self, description: Description) -> None:
        """Refuse a model that the layout cannot hold, from its config or from a whole `Source`."""

    @abstractmethod
    def check_budget(self, fixed: Mapping[int, float], kept_bytes: int) -> None:
        """Given the bits of the hot and kept layers, and the bytes of the kept ones."""

    @abstractmethod
    def uncalibrated(self) -> list[int]:
        """The layers whose experts the model has yet to be run for."""

    @abstractmethod
    def calibrate(
        self, source: Source, rows: Callable[[], list[torch.Tensor]], linears: list[Linear]
    ) -> None:
        """`rows` is not called unless the model has to run."""

    @abstractmethod
    def plan(self, source: Source, accept_uncalibrated: bool) -> None: ...

    @abstractmethod
    def scratch_bytes(self, states: int, inputs: int, tokens: int) -> int:
        """What calibrating writes, given the bytes of one layer's states and of its inputs."""

    @abstractmethod
    def split_bytes(self, stored: Mapping[int, int], kept: int, hot: int) -> tuple[float, float]:
        """Of the hot and of the tail experts in all the split layers.

        The arguments are bytes: of each layer's experts as stored, and of the kept and hot layers.
        """
