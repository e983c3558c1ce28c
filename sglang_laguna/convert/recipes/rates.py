"""`--bpw`: each matrix gets the rate that it is worth, in an ordinary checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.outputs.stock import StockOutput
from sglang_laguna.convert.recipes.recipe import Recipe
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.convert.stages.backward import backpropagate, layers_without_gradients
from sglang_laguna.convert.stages.plan import plan
from sglang_laguna.convert.stages.plan_rates import budget_of, layer_weights, split_by_sensitivity
from sglang_laguna.convert.stages.sensitivity import measure_sensitivity


class RatesRecipe(Recipe):
    layout = StockOutput
    tail_is_in_shards = True
    passes = 4.5  # with the sensitivities

    def check_model(self, description: Description) -> None:
        """It holds every model that can be calibrated."""

    def check_budget(self, fixed: Mapping[int, float], kept_bytes: int) -> None:
        budget_of(self.spec, self.settings, fixed)

    def uncalibrated(self) -> list[int]:
        return layers_without_gradients(self.work, self._calibrated_layers)

    def calibrate(
        self, source: Source, rows: Callable[[], list[torch.Tensor]], linears: list[Linear]
    ) -> None:
        if self.uncalibrated() or self.output.linear_files.layers_without_hessians(linears):
            backpropagate(source, self.work, rows(), self._calibrated_layers, linears)
        measure_sensitivity(source, self.work, self._calibrated_layers)

    def plan(self, source: Source, accept_uncalibrated: bool) -> None:
        """The whole model, since its shards span layers."""
        layers = self.spec.sparse_layers
        plan(source, self.work, self.settings, layers, split_by_sensitivity, accept_uncalibrated)

    def scratch_bytes(self, states: int, inputs: int, tokens: int) -> int:
        # Inputs and gradients take the place of each layer's states.
        each = max(states, inputs + 2 * tokens * self.spec.hidden)
        return 3 * states + (self.spec.num_layers - min(self.uncalibrated())) * each

    def split_bytes(self, stored: Mapping[int, int], kept: int, hot: int) -> tuple[float, float]:
        """Which of them stay hot is not known before the plan, and changes nothing in the sum."""
        spec, layers = self.spec, self.settings.split_layers(self.spec)
        assert self.settings.bpw
        budget = self.settings.bpw / 8 * layer_weights(spec) * len(spec.sparse_layers)
        matrices = len(layers) * spec.num_experts * len(spec.projections)
        vectors = matrices * 2 * (spec.hidden + spec.padded_width)
        return 0, max(0, min(budget - kept - hot, sum(stored[n] for n in layers))) + vectors

    @property
    def _calibrated_layers(self) -> list[int]:
        """To plan, a run needs every layer, whichever it goes on to encode."""
        return self.layers if self.is_one_stage else self.settings.converted_layers(self.spec)
