"""A worker under `--cpu-offload-gb`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from threading import Thread
from typing import Any

import torch

from sglang_laguna.backend import NAME, compat
from sglang_laguna.backend.compat import Hook, Original
from sglang_laguna.backend.offload_limits import expert_sizes, plan_offloading
from sglang_laguna.backend.residence import Held, Residence
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.formats.experts import LayerWeights
from sglang_laguna.ops.residency.cache import ExpertCache
from sglang_laguna.ops.residency.memory import host_bytes
from sglang_laguna.ops.residency.movable import movable_layer
from sglang_laguna.ops.residency.plan import Shares
from sglang_laguna.ops.residency.state import Totals, decay_shift_for

_COUNTERS = {
    "expert_hits": "Experts that a step needed, and found on the card.",
    "expert_misses": "Experts that a step needed, and fetched from the host.",
    "fetched_bytes": "Bytes of experts fetched from the host, for misses and for long prefills.",
}
_METRICS_SECONDS = 1


class Offloading(Residence):
    def __init__(self, checkpoint: Checkpoint, gib: int, host_share: int) -> None:
        self._checkpoint, self._gib, self._host_share = checkpoint, gib, host_share
        self._record: torch.Tensor | None = None  # routes, by layer and expert
        self._scratch: torch.Tensor | None = None
        self.cache: ExpertCache | None = None

    def hooks(self) -> dict[str, Hook]:
        return {compat.PLACE_BY_RECORD: self._keep_record, compat.FORWARD: self._forward}

    def hold(
        self,
        index: int,
        weights: LayerWeights,
        placements: Mapping[int, Placement],
        device: torch.device,
    ) -> Held:
        if self.cache is None:
            sizes = expert_sizes(self._checkpoint, placements)
            plan = plan_offloading(sizes, self._gib, self._host_share, self._shares(placements))
            self.card_bytes, self.cache_bytes = plan.card_bytes, plan.cache_bytes
            self.host_bytes = plan.host_bytes
            spec = self._checkpoint.spec
            self.cache = ExpertCache(plan, device, decay_shift_for(spec.num_experts, spec.top_k))
            # All layers pass through it: the card copies to new, pageable memory far more slowly.
            self._scratch = host_bytes(max(map(sum, sizes.values())), device)
        experts = movable_layer(weights, device, self._scratch)
        compute = self.cache.add(index, experts)
        if self.cache.states:
            self._scratch = None
        return experts.layer, compute

    def warming_up(self) -> AbstractContextManager[Any]:
        return self.cache.frozen() if self.cache else nullcontext()

    def export_metrics(self, labels: Mapping[str, object]) -> None:
        """A thread passes the card's totals on, so that they are right on an idle server too."""
        from prometheus_client import Counter  # late, as in `summary`

        counters = [
            Counter(f"sglang:{NAME}_{name}", about, tuple(labels)).labels(**labels)
            for name, about in _COUNTERS.items()
        ]

        def follow(cache: ExpertCache) -> None:
            passed = Totals(0, 0, 0)
            while True:
                totals = cache.totals
                for counter, now, before in zip(counters, totals, passed, strict=True):
                    counter.inc(now - before)
                passed = totals
                time.sleep(_METRICS_SECONDS)

        Thread(target=follow, args=[self.cache], name=f"{NAME} metrics", daemon=True).start()

    def _keep_record(
        self, original: Original, model_config: Any, logical_count: Any, **kwargs: Any
    ) -> Any:
        counts = torch.as_tensor(logical_count).cpu()
        self._record = counts.view(-1, *counts.shape[-2:]).sum(0).double()
        return original(model_config, logical_count, **kwargs)

    def _shares(self, placements: Mapping[int, Placement]) -> Shares:
        if self._record is None:
            return {}
        spec = self._checkpoint.spec
        shares = spec.top_k * self._record / self._record.sum(1, keepdim=True).clamp(min=1)
        return {
            layer: shares[layer, list(placement.experts(spec.experts_in(layer)))].tolist()
            for layer, placement in placements.items()
        }

    def _forward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A pass may stop before the layer that is being fetched, and a graph may come next."""
        try:
            return original(*args, **kwargs)
        finally:
            if self.cache:
                self.cache.settle()
