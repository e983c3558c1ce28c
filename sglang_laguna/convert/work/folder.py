"""The work folder: everything that one stage leaves for the next.

Each file appears atomically. Files are copied between hosts, so each names the settings behind it.
"""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from sglang_laguna.convert.settings import (
    CalibrationSettings,
    PlanSettings,
    calibration_id,
    conversion_id,
)
from sglang_laguna.convert.sources.expert import StoredExpert
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec, model_spec
from sglang_laguna.storage.files import read_json, save_tensors, write_json

Record = TypeVar("Record")
_ORIGIN = "origin"
_NVFP4_PARTS = ("codes", "scales", "multiplier")


@dataclass(frozen=True)
class LayerStats:
    """The lists have one entry for each expert id."""

    saliency: list[float]
    routed_tokens: list[int]
    input_peak: float
    activation_peaks: list[float]


@dataclass(frozen=True)
class LayerSplit:
    hot: list[int]
    tail: list[int]
    uncalibrated: list[int]  # of the tail


@dataclass(frozen=True)
class RoutedInputs:
    x: torch.Tensor  # bfloat16 [tokens, hidden]: it has fp32's range, which Laguna needs
    ids: torch.Tensor  # int16 [tokens, top_k]
    weights: torch.Tensor  # float32 [tokens, top_k]

    def to(self, device: torch.device) -> RoutedInputs:
        return RoutedInputs(self.x.to(device), self.ids.to(device), self.weights.to(device))


class LayerWork:
    """One layer's files: all that encoding it needs, beside the work folder's JSON files."""

    def __init__(self, work: Work, folder: Path) -> None:
        self._work, self.folder = work, folder
        self.stats_path = folder / "stats.json"
        self.split_path = folder / "split.json"
        self.inputs_path = folder / "inputs.safetensors"
        self.weights_path = folder / "tail-weights.safetensors"

    def stats(self) -> LayerStats:
        return _read_record(self.stats_path, LayerStats, "calibrate", self._work.calibration_id())

    def write_stats(self, stats: LayerStats) -> None:
        write_json(self.stats_path, asdict(stats) | {_ORIGIN: self._work.calibration_id()})

    def split(self) -> LayerSplit:
        return _read_record(self.split_path, LayerSplit, "plan", self._work.conversion_id())

    def write_split(self, split: LayerSplit) -> None:
        write_json(self.split_path, asdict(split) | {_ORIGIN: self._work.conversion_id()})

    def inputs(self) -> RoutedInputs:
        origin = self._work.calibration_id()
        return RoutedInputs(**read_tensors(self.inputs_path, "calibrate", origin))

    def write_inputs(self, inputs: RoutedInputs) -> None:
        write_tensors(self.inputs_path, vars(inputs), self._work.calibration_id())

    def tail_weights(self) -> dict[int, StoredExpert]:
        return read_experts(self.weights_path, self._work.conversion_id())

    def write_tail_weights(self, experts: dict[int, StoredExpert]) -> None:
        write_experts(self.weights_path, experts, self._work.conversion_id())


class Work:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_path = folder / "source-config.json"
        self.calibration_path = folder / "calibration.json"
        self.plan_path = folder / "plan.json"

    def layer(self, index: int) -> LayerWork:
        return LayerWork(self, self.folder / f"layer-{index:02d}")

    def state_path(self, layer: int) -> Path:
        """The hidden states that enter `layer`."""
        return self.folder / f"state-{layer}.safetensors"

    def spec(self) -> ModelSpec:
        _require(self.config_path, "calibrate")
        return model_spec(read_json(self.config_path))

    def calibration(self) -> CalibrationSettings:
        return _read_record(self.calibration_path, CalibrationSettings, "calibrate")

    def plan(self) -> PlanSettings:
        return _read_record(self.plan_path, PlanSettings, "plan")

    def calibration_id(self) -> str:
        return calibration_id(self.calibration())

    def conversion_id(self) -> str:
        return conversion_id(self.calibration(), self.plan())

    def forget_plan(self) -> None:
        for folder in self.folder.glob("layer-*"):
            layer = LayerWork(self, folder)
            layer.weights_path.unlink(missing_ok=True)
            layer.split_path.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete our files. Anything else that was put in the folder stays."""
        if not self.config_path.exists():
            return
        for folder in self.folder.glob("layer-[0-9]*"):
            shutil.rmtree(folder, ignore_errors=True)
        records = self.plan_path, self.calibration_path, self.config_path
        remove_leftovers(self.folder)
        for path in (*self.folder.glob("state-[0-9]*.safetensors"), *records):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()


def remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of writes that were killed: ours, and safetensors' own."""
    for path in (*folder.rglob(".*.partial"), *folder.rglob(".tmp??????")):
        path.unlink(missing_ok=True)


def write_record(path: Path, record: Any) -> None:
    write_json(path, asdict(record))


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], origin: str) -> None:
    save_tensors(path, tensors, {_ORIGIN: origin})


def read_tensors(path: Path, stage: str, origin: str) -> dict[str, torch.Tensor]:
    _require(path, stage)
    try:
        with safe_open(path, "pt") as file:
            _check_origin(path, stage, (file.metadata() or {}).get(_ORIGIN), origin)
        return load_file(path)
    except SafetensorError as error:
        raise LagunaError(f"{path} is damaged; delete it and run --stage {stage} again") from error


def write_experts(path: Path, experts: dict[int, StoredExpert], origin: str) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for expert, matrices in experts.items():
        for projection, matrix in matrices.items():
            parts = vars(matrix) if isinstance(matrix, Nvfp4Matrix) else {"weight": matrix}
            tensors |= {f"{expert}.{projection}.{part}": value for part, value in parts.items()}
    write_tensors(path, tensors, origin)


def read_experts(path: Path, origin: str) -> dict[int, StoredExpert]:
    tensors = read_tensors(path, "plan", origin)
    experts: dict[int, StoredExpert] = {int(name.partition(".")[0]): {} for name in tensors}
    for expert, matrices in experts.items():
        for projection in PROJECTIONS:
            prefix = f"{expert}.{projection}."
            if prefix + "weight" in tensors:
                matrices[projection] = tensors[prefix + "weight"]
            else:
                matrices[projection] = Nvfp4Matrix(*(tensors[prefix + p] for p in _NVFP4_PARTS))
    return experts


def _require(path: Path, stage: str) -> None:
    if not path.exists():
        raise LagunaError(f"{path} is missing; run --stage {stage} first, or copy it here")


def _check_origin(path: Path, stage: str, found: object, origin: str | None) -> None:
    if found != origin:
        raise LagunaError(
            f"{path} comes from another conversion; delete it and run --stage {stage} again, "
            "or copy the right one here"
        )


def _read_record(path: Path, kind: type[Record], stage: str, origin: str | None = None) -> Record:
    _require(path, stage)
    fields = read_json(path)
    _check_origin(path, stage, fields.pop(_ORIGIN, None), origin)
    try:
        return kind(**fields)
    except TypeError as error:
        raise LagunaError(f"{path} is damaged; delete it and run --stage {stage} again") from error
