"""A checkpoint's own shards, with their tensors sorted into routed experts and others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from sglang_laguna.checkpoint.markers import refuse_mixed_conversions
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.tensor_file import DerivedTensor
from sglang_laguna.storage.tensor_folder import TensorFolder


class Shards:
    def __init__(
        self, model_dir: Path, spec: ModelSpec, unlisted: bool = False, conversion_id: object = None
    ) -> None:
        self.tensors = TensorFolder(model_dir, unlisted=unlisted)
        self.spec = spec.named_as(self.tensors)
        self.notes = [f"{cause} That file is left out." for cause in self.tensors.skipped]
        refuse_mixed_conversions(self.tensors, conversion_id)
        # The routed experts' tensors, and under `None` all others.
        self.by_layer = self._by_layer()
        firsts = (names[0] for layer, names in self.by_layer.items() if layer is not None)
        self.inventory = [*firsts, *self.names_in(None)]

    def names_in(self, layer: int | None) -> list[str]:
        return self.by_layer.get(layer, [])

    def refuse_unknown_experts(self, layers: Iterable[int], other_names: Iterable[str]) -> None:
        """Such as stacked ones, for which SGLang's hybrid layer has no parameter."""
        blocks = tuple(f"{self.spec.experts_module(layer)}." for layer in layers)
        for name in other_names:
            if name.startswith(blocks) and not name.endswith("e_score_correction_bias"):
                raise self.tensors[name].fault("is not part of any of that layer's experts.")

    def restore(self, names: list[str], restored: Iterable[DerivedTensor]) -> list[str]:
        """Put these in the place of their sources, in `names` too. Returns their modules."""
        restored = list(restored)
        for tensor in restored:
            self.tensors.derive(tensor)
        candidates = dict.fromkeys([*names, *(tensor.name for tensor in restored)])
        names[:] = [name for name in candidates if name in self.tensors]
        return [it.name.removesuffix(".weight") for it in restored if it.name.endswith(".weight")]

    def _by_layer(self) -> dict[int | None, list[str]]:
        spec, tensors = self.spec, self.tensors
        counts = {it: spec.experts_in(it) for it in (*spec.sparse_layers, *spec.draft_layers)}
        by_layer: dict[int | None, list[str]] = defaultdict(list)
        for name in tensors.names:
            tensor = spec.parse(name)
            if tensor and tensor.expert >= counts.get(tensor.layer, tensor.expert + 1):
                count = counts[tensor.layer]
                raise tensors[name].fault(f"lies beyond config.json's {count} experts.")
            by_layer[tensor.layer if tensor else None].append(name)
        return dict(by_layer)
