"""The work folder: everything that one stage leaves for the next."""

from __future__ import annotations

import math
import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from sglang_laguna.convert.devices import has_room
from sglang_laguna.convert.quantizers.hessian import RoutedTokens
from sglang_laguna.convert.settings import (
    CalibrationSettings,
    PlanSettings,
    calibration_id,
    conversion_id,
)
from sglang_laguna.convert.sources.expert import Side, SourceExpert
from sglang_laguna.convert.work.records import (
    read_matrices,
    read_record,
    read_tensors,
    require,
    write_matrices,
    write_record,
    write_tensors,
)
from sglang_laguna.formats.codebooks import MUL1
from sglang_laguna.models.spec import ModelSpec, model_spec
from sglang_laguna.storage.files import errors_at, read_json


@dataclass(frozen=True)
class LayerStats:
    """The lists have one entry for each expert id."""

    saliency: list[float]
    routed_tokens: list[int]
    input_peak: float
    activation_peaks: list[float]

    def fits(self, experts: int) -> bool:
        lists: list[Sequence[float]] = [self.saliency, self.routed_tokens, self.activation_peaks]
        values = (self.input_peak, *(value for found in lists for value in found))
        return set(map(len, lists)) == {experts} and all(0 <= it < math.inf for it in values)

    def starved(self, experts: Iterable[int], min_routed_tokens: int) -> list[int]:
        return [expert for expert in experts if self.routed_tokens[expert] < min_routed_tokens]


@dataclass(frozen=True)
class LayerSplit:
    hot: list[int]
    tail: list[int]
    uncalibrated: list[int]  # of the tail
    # Under `--bpw`: for each side, the rate of each expert of the tail.
    rates: dict[str, list[float]] = field(default_factory=dict)

    def fits(self, experts: int, with_rates: bool) -> bool:
        rates = [self.rates.get(side, []) for side in Side if with_rates]
        return (
            sorted(self.hot + self.tail) == list(range(experts))
            and set(self.uncalibrated) <= set(self.tail)
            and all(len(it) == len(self.tail) and set(it) <= {*MUL1.rates} for it in rates)
        )


@dataclass(frozen=True)
class RoutedInputs:
    x: torch.Tensor  # bfloat16 [tokens, hidden]: it has fp32's range, which Laguna needs
    ids: torch.Tensor  # int16 [tokens, top_k]
    weights: torch.Tensor  # float32 [tokens, top_k]

    def tokens_of(self, expert: int, gradients: torch.Tensor | None = None) -> RoutedTokens:
        row, choice = torch.nonzero(self.ids == expert, as_tuple=True)
        chosen = None if gradients is None else gradients[row]
        return RoutedTokens(self.x[row], self.weights[row, choice], chosen)

    def near(self, device: torch.device) -> RoutedInputs:
        """On `device` if there is room, since gathering an expert's rows on the CPU is slow."""
        if not has_room(device, self.x.nbytes):
            return self
        return RoutedInputs(*(tensor.to(device) for tensor in vars(self).values()))


@dataclass(frozen=True)
class GradientSummary:
    """All that encoding needs of a layer's gradients."""

    norms: torch.Tensor  # float32 [tokens]
    hessian: torch.Tensor  # float32 [hidden, hidden]


@dataclass(frozen=True)
class Sensitivity:
    """For one side of a layer's experts."""

    values: torch.Tensor  # float64 [experts]: the KL that noise as strong as the weights would add
    shared: torch.Tensor  # float16 [hidden]: the vector that they all have


class LayerWork:
    """One layer's files: all that encoding it needs, beside the work folder's JSON files."""

    def __init__(self, work: Work, folder: Path) -> None:
        self._work, self.folder = work, folder
        self.stats_path = folder / "stats.json"
        self.split_path = folder / "split.json"
        self.inputs_path = folder / "inputs.safetensors"
        self.gradients_path = folder / "gradients.safetensors"
        self.gradient_summary_path = folder / "gradient-summary.safetensors"
        self.sensitivity_path = folder / "sensitivity.safetensors"
        self.encoded_folder = folder / "encoded"
        self.weights_path = folder / "tail-weights.safetensors"

    def stats(self) -> LayerStats:
        origin, experts = self._work.calibration_id(), self._work.spec().num_experts
        return read_record(
            self.stats_path, LayerStats, "calibrate", origin, lambda it: it.fits(experts)
        )

    def write_stats(self, stats: LayerStats) -> None:
        write_record(self.stats_path, stats, self._work.calibration_id())

    def split(self) -> LayerSplit:
        origin, experts = self._work.conversion_id(), self._work.spec().num_experts
        with_rates = self._work.plan().bpw is not None
        return read_record(
            self.split_path, LayerSplit, "plan", origin, lambda it: it.fits(experts, with_rates)
        )

    def write_split(self, split: LayerSplit) -> None:
        write_record(self.split_path, split, self._work.conversion_id())

    def inputs(self) -> RoutedInputs:
        origin = self._work.calibration_id()
        return RoutedInputs(**read_tensors(self.inputs_path, "calibrate", origin))

    def write_inputs(self, inputs: RoutedInputs) -> None:
        write_tensors(self.inputs_path, vars(inputs), self._work.calibration_id())

    def gradients(self) -> torch.Tensor:
        """bfloat16 `[tokens, hidden]`: at the routed experts' summed output."""
        origin = self._work.calibration_id()
        return read_tensors(self.gradients_path, "calibrate", origin)["gradients"]

    def write_gradients(self, gradients: torch.Tensor) -> None:
        write_tensors(self.gradients_path, {"gradients": gradients}, self._work.calibration_id())

    def gradient_summary(self) -> GradientSummary:
        origin = self._work.calibration_id()
        return GradientSummary(**read_tensors(self.gradient_summary_path, "calibrate", origin))

    def write_gradient_summary(self, summary: GradientSummary) -> None:
        write_tensors(self.gradient_summary_path, vars(summary), self._work.calibration_id())

    def sensitivity(self) -> dict[Side, Sensitivity]:
        saved = read_tensors(self.sensitivity_path, "calibrate", self._work.calibration_id())
        return {
            side: Sensitivity(saved[f"{side}.values"], saved[f"{side}.shared"]) for side in Side
        }

    def write_sensitivity(self, sides: dict[Side, Sensitivity]) -> None:
        tensors = {f"{side}.{k}": v for side in Side for k, v in vars(sides[side]).items()}
        write_tensors(self.sensitivity_path, tensors, self._work.calibration_id())

    def tail_weights(self) -> dict[int, SourceExpert]:
        experts: dict[int, SourceExpert] = {}
        for name, matrix in read_matrices(self.weights_path, self._work.conversion_id()).items():
            expert, projection = name.split(".")
            experts.setdefault(int(expert), {})[projection] = matrix
        return experts

    def write_tail_weights(self, experts: dict[int, SourceExpert]) -> None:
        matrices = {f"{n}.{name}": it for n in experts for name, it in experts[n].items()}
        write_matrices(self.weights_path, matrices, self._work.conversion_id())


class Work:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_path = folder / "source-config.json"
        self.calibration_path = folder / "calibration.json"
        self.plan_path = folder / "plan.json"
        self.provenance_path = folder / "provenance.json"
        self.linears_path = folder / "linears.json"
        self.tokens_path = folder / "tokens.safetensors"
        self.outputs_folder = folder / "outputs"
        self.locks_folder = folder / "locks"

    def layer(self, index: int) -> LayerWork:
        return LayerWork(self, self.folder / f"layer-{index:02d}")

    def state_path(self, layer: int) -> Path:
        """The hidden states that enter `layer`."""
        return self.folder / f"state-{layer}.safetensors"

    def gradient_path(self, layer: int) -> Path:
        """The gradients at the hidden states that enter `layer`."""
        return self.folder / f"state-{layer}-gradient.safetensors"

    def read_rows(self, path: Path, tokens: list[torch.Tensor]) -> list[torch.Tensor]:
        """Hidden states or their gradients, cut as `tokens` is."""
        joined = read_tensors(path, "calibrate", self.calibration_id())["hidden"]
        return list(joined.split([len(row) for row in tokens]))

    def write_rows(self, path: Path, rows: list[torch.Tensor]) -> None:
        write_tensors(path, {"hidden": torch.cat(rows)}, self.calibration_id())

    def tokens(self) -> list[torch.Tensor]:
        """The rows that are calibrated on."""
        tokens = read_tensors(self.tokens_path, "calibrate", self.calibration_id())["tokens"]
        return list(tokens.split(self.calibration().row_length))

    def in_prompt(self) -> torch.Tensor:
        """As in `Draw`. A folder that was begun without these marks goes on without."""
        saved = read_tensors(self.tokens_path, "calibrate", self.calibration_id())
        return saved.get("in_prompt", torch.zeros_like(saved["tokens"], dtype=torch.bool))

    def write_tokens(self, rows: list[torch.Tensor], in_prompt: torch.Tensor) -> None:
        tensors = {"tokens": torch.cat(rows), "in_prompt": in_prompt}
        write_tensors(self.tokens_path, tensors, self.calibration_id())

    def spec(self) -> ModelSpec:
        require(self.config_path, "calibrate")
        config = read_json(self.config_path)
        with errors_at(self.config_path):
            return model_spec(config)

    def calibration(self) -> CalibrationSettings:
        return read_record(
            self.calibration_path,
            CalibrationSettings,
            "calibrate",
            None,
            lambda it: 0 < it.row_length <= it.tokens <= sys.maxsize,
        )

    def plan(self) -> PlanSettings:
        require(self.plan_path, "plan")
        spec = self.spec()
        return read_record(
            self.plan_path, PlanSettings, "plan", None, lambda it: it.options().resolve(spec) == it
        )

    def calibration_id(self) -> str:
        return calibration_id(self.calibration())

    def conversion_id(self) -> str:
        return conversion_id(self.calibration(), self.plan())

    def has_encoded(self) -> bool:
        return any(self.folder.glob("layer-*/encoded/[!.]*"))

    def is_planned(self) -> bool:
        return any(self.folder.glob("layer-*/split.json"))

    def forget_plan(self) -> None:
        """What was calibrated or encoded stays."""
        self.linears_path.unlink(missing_ok=True)
        for pattern in ("layer-*/*-weights.safetensors", "layer-*/split.json"):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete our files. Anything else that was put in the folder stays.

        The plan goes first and the config last, so that a removal that was cut short shows.
        """
        if self.config_path.exists():
            self.plan_path.unlink(missing_ok=True)
            layers = self.folder.glob("layer-[0-9]*")
            for folder in (*layers, self.locks_folder, self.outputs_folder):
                shutil.rmtree(folder, ignore_errors=True)
            remove_leftovers(self.folder)
            states = self.folder.glob("state-[0-9]*.safetensors")
            records = self.linears_path, self.provenance_path, self.calibration_path
            for path in (*states, self.tokens_path, *records, self.config_path):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()


def remove_leftovers(folder: Path, below: bool = True) -> None:
    """Delete the temporary files of writes that were killed: ours, and safetensors' own."""
    find = folder.rglob if below else folder.glob
    for path in (*find(".*.partial"), *find(".tmp??????")):
        path.unlink(missing_ok=True)
