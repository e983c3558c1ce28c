"""The work folder: everything that one stage leaves for the next. Each file appears atomically."""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from sglang_laguna.checkpoint.files import read_json, save_tensors, write_json
from sglang_laguna.checkpoint.models import PROJECTIONS, ModelSpec, model_spec
from sglang_laguna.convert.expert import StoredExpert
from sglang_laguna.convert.settings import CalibrationSettings, PlanSettings
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

Record = TypeVar("Record")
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

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stats_path = folder / "stats.json"
        self.split_path = folder / "split.json"
        self.inputs_path = folder / "inputs.safetensors"
        self.weights_path = folder / "tail-weights.safetensors"

    def stats(self) -> LayerStats:
        return _read_record(self.stats_path, LayerStats, "calibrate")

    def split(self) -> LayerSplit:
        return _read_record(self.split_path, LayerSplit, "plan")

    def inputs(self) -> RoutedInputs:
        return RoutedInputs(**read_tensors(self.inputs_path, "calibrate"))

    def tail_weights(self) -> dict[int, StoredExpert]:
        return read_experts(self.weights_path)


class Work:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_path = folder / "source-config.json"
        self.calibration_path = folder / "calibration.json"
        self.plan_path = folder / "plan.json"

    def layer(self, index: int) -> LayerWork:
        return LayerWork(self.folder / f"layer-{index:02d}")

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

    def forget_plan(self) -> None:
        for layer in map(LayerWork, self.folder.glob("layer-*")):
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


def read_tensors(path: Path, stage: str) -> dict[str, torch.Tensor]:
    _require(path, stage)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise LagunaError(f"{path} is damaged; delete it and run --stage {stage} again") from error


def write_experts(path: Path, experts: dict[int, StoredExpert]) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for expert, matrices in experts.items():
        for projection, matrix in matrices.items():
            parts = vars(matrix) if isinstance(matrix, Nvfp4Matrix) else {"weight": matrix}
            tensors |= {f"{expert}.{projection}.{part}": value for part, value in parts.items()}
    save_tensors(path, tensors)


def read_experts(path: Path) -> dict[int, StoredExpert]:
    tensors = read_tensors(path, "plan")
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


def _read_record(path: Path, kind: type[Record], stage: str) -> Record:
    _require(path, stage)
    try:
        return kind(**read_json(path))
    except TypeError as error:
        raise LagunaError(f"{path} is damaged; delete it and run --stage {stage} again") from error
