"""A tier or `--expert-gib`: hot experts and a tail of one rate, in the published layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from sglang_laguna.checkpoint.float4 import hot_expert_bytes
from sglang_laguna.checkpoint.layouts.published.budget import tail_expert_bytes
from sglang_laguna.checkpoint.layouts.published.tail import slice_count
from sglang_laguna.convert.linears import Linear
from sglang_laguna.convert.outputs.published import PublishedOutput
from sglang_laguna.convert.recipes.recipe import Recipe
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.convert.stages.calibrate import calibrate, pending_layers
from sglang_laguna.convert.stages.plan import plan
from sglang_laguna.convert.stages.plan_tiers import hot_total, split_by_saliency
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import MXFP4
from sglang_laguna.formats.exl3 import ROTATION


class TiersRecipe(Recipe):
    layout = PublishedOutput
    tail_is_in_shards = False
    passes = 1.0

    def check_model(self, description: Description) -> None:
        width, layers = self.spec.width, self.spec.sparse_layers
        if self.spec.unusual_experts:
            raise _only_bpw(self.spec.unusual_experts)
        if width % ROTATION:
            raise _only_bpw(f"a width of {width}, which is no multiple of {ROTATION}")
        if description.raw_quantization and not description.quantization:
            raise _only_bpw("weights that are quantized, but not to NVFP4")
        if isinstance(description, Source) and MXFP4 in map(description.float4, layers):
            raise _only_bpw("MXFP4 experts")

    def check_budget(self, fixed: Mapping[int, float], kept_bytes: int) -> None:
        hot_total(self.spec, self.settings, kept_bytes)

    def uncalibrated(self) -> list[int]:
        return pending_layers(self.work, self.layers, self._layers_with_inputs)

    def calibrate(
        self, source: Source, rows: Callable[[], list[torch.Tensor]], linears: list[Linear]
    ) -> None:
        if self.uncalibrated():
            calibrate(source, self.work, rows(), self.layers, self._layers_with_inputs)

    def plan(self, source: Source, accept_uncalibrated: bool) -> None:
        plan(source, self.work, self.settings, self.layers, split_by_saliency, accept_uncalibrated)

    def scratch_bytes(self, states: int, inputs: int, tokens: int) -> int:
        # The next file of states is written before the last one goes.
        return 2 * states + len(set(self.uncalibrated()) & set(self._layers_with_inputs)) * inputs

    def split_bytes(self, stored: Mapping[int, int], kept: int, hot: int) -> tuple[float, float]:
        spec, settings = self.spec, self.settings
        experts = len(settings.split_layers(spec)) * spec.num_experts
        count = hot_total(spec, settings, kept)
        tail = tail_expert_bytes(spec, settings.bits, slice_count(spec.width))
        return count * hot_expert_bytes(spec), (experts - count) * tail

    @property
    def _layers_with_inputs(self) -> list[int]:
        return self.layers if self.settings.compensate else self.split_layers


def _only_bpw(what: str) -> LagunaError:
    return LagunaError(f"the published layout cannot hold {what}; convert this model with --bpw")
