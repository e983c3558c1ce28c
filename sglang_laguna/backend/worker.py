"""The hooks of a worker that serves a hybrid checkpoint."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.managers.io_struct import BeginWeightUpdateReqOutput
from sglang.srt.runtime_context import get_disagg, get_flags, get_model, get_server_args

from sglang_laguna.backend import NAME
from sglang_laguna.backend.hooks import Hook, apply_now, lost_hook
from sglang_laguna.backend.kv_scales import has_scaled_cache, load_kv_scales
from sglang_laguna.backend.launch import open_served_checkpoint
from sglang_laguna.backend.method import HybridMoeMethod
from sglang_laguna.backend.refusals import (
    WEIGHT_UPDATE_REFUSAL,
    check_arguments,
    check_lora_targets,
)
from sglang_laguna.backend.runner import register_runner
from sglang_laguna.backend.warmup import planned_rows, warm_up
from sglang_laguna.backend.weights import (
    ExpertSource,
    NamedTensor,
    mark_unloaded,
    require_loaded,
    sglang_share,
)
from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT

logger = logging.getLogger(__name__)

_INITIALIZE = "sglang.srt.model_executor.model_runner.ModelRunner.initialize"
_BUILD_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__"
_LOADER = "sglang.srt.model_loader.loader"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

Original = Callable[..., Any]


@cache
def activate() -> None:
    arguments = resolving_view(get_server_args())
    check_arguments(arguments)
    source = ExpertSource(open_served_checkpoint(arguments), arguments.load_format == "dummy")
    apply_now(Worker(source, arguments.model_path).hooks())
    register_runner()


class Worker:
    def __init__(self, source: ExpertSource, model_path: str) -> None:
        self.source, self.model_path = source, model_path
        self.checkpoint = source.checkpoint
        self.building: str | None = None  # "target" or "draft", while SGLang builds that model

    def hooks(self) -> dict[str, Hook]:
        return {
            "sglang.srt.layers.moe.utils.initialize_moe_config": self.choose_stock_backend,
            _INITIALIZE: self.initialize,
            _BUILD_LAYER: self.build_layer,
            f"{_LOADER}.DefaultModelLoader._prepare_weights": self.find_base,
            f"{_LOADER}.filter_duplicate_safetensors_files": self.list_shards,
            f"{_LOADER}.DefaultModelLoader.load_weights_only": self.load_base,
            f"{_UPDATER}.begin_weight_update": self.refuse_update,
        }

    def choose_stock_backend(self, original: Original) -> None:
        """Stock methods read the process's backend and misbehave under a name they do not know.

        Hybrid layers carry their own runner, so kept layers can have the process's setting.
        """
        original()
        # Left to itself, ModelOpt's method picks a runner that only some Blackwell cards have.
        marlin = self.checkpoint.flavour is MODELOPT and self.checkpoint.tier_map.kept_layers
        stock = MoeRunnerBackend.MARLIN if marlin else MoeRunnerBackend.AUTO
        get_flags().moe.runner_backend = stock

    def initialize(self, original: Original, runner: Any, *args: Any, **kwargs: Any) -> None:
        self.building = "draft" if runner.is_draft_worker else "target"
        try:
            original(runner, *args, **kwargs)
        finally:
            self.building = None
        if not runner.is_draft_worker:
            self._finish(runner)

    def build_layer(self, original: Original, *args: Any, **kwargs: Any) -> None:
        if self.building is None:
            raise lost_hook(_INITIALIZE)
        index = inspect.signature(original).bind(*args, **kwargs).arguments["layer_id"]
        if self.building == "target" and self.checkpoint.plan(index) is not None:
            kwargs["quant_method"] = HybridMoeMethod(self.source, index)
        original(*args, **kwargs)

    def find_base(
        self, original: Original, loader: Any, path: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Given a hub id, SGLang would download every tier's tail. Adapters come here too."""
        if path == self.model_path:
            path = str(self.checkpoint.model_dir)
        return original(loader, path, *args, **kwargs)

    def list_shards(
        self, original: Original, files: list[str], folder: str, *args: Any, **kwargs: Any
    ) -> Any:
        """SGLang would refuse an index that still lists shards which held only tail experts."""
        if folder == str(self.checkpoint.model_dir):
            return [str(path) for path in self.checkpoint.require_base().shards]
        return original(files, folder, *args, **kwargs)

    def load_base(
        self,
        original: Original,
        model: Any,
        weights: Iterable[NamedTensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.building != "target":
            return original(model, weights, *args, **kwargs)
        mark_unloaded(model)
        result = original(model, sglang_share(self.checkpoint, weights), *args, **kwargs)
        require_loaded(model, self.checkpoint)
        return result

    def refuse_update(self, original: Original, *args: Any) -> BeginWeightUpdateReqOutput:
        return BeginWeightUpdateReqOutput(success=False, message=WEIGHT_UPDATE_REFUSAL)

    def _finish(self, runner: Any) -> None:
        layers = self._hybrid_layers(runner)
        if runner.lora_manager:  # an adapter's own config may name more than the flags did
            check_lora_targets(runner.lora_manager.target_modules)
        if not self.source.dummy and has_scaled_cache(
            runner.kv_cache_dtype, get_model().kv_cache_dtype
        ):
            scaled = load_kv_scales(runner.model, self.checkpoint)
            if scaled:
                logger.info("%s: loaded the FP8 KV-cache scales of %d layers", NAME, scaled)
        if layers:  # a pipeline stage may hold none
            rows = planned_rows()
            self._log_summary(layers, rows, warm_up(layers, rows).nbytes)

    def _hybrid_layers(self, runner: Any) -> list[Any]:
        layers = [
            module
            for module in runner.model.modules()
            if isinstance(module, FusedMoE) and isinstance(module.quant_method, HybridMoeMethod)
        ]
        stage = range(runner.layer_info.start_layer, runner.layer_info.end_layer)
        wanted = {index for index in self.checkpoint.tier_map.layers if index in stage}
        if {layer.layer_id for layer in layers} != wanted:
            raise lost_hook(_BUILD_LAYER)
        return layers

    def _log_summary(self, layers: list[Any], rows: int, workspace_bytes: int) -> None:
        tier_map = self.checkpoint.tier_map
        methods = [layer.quant_method for layer in layers]
        role = get_disagg().disaggregation_mode
        facts = {
            "tier": tier_map.tier,
            "layers": len(tier_map.layers),
            "kept_layers": len(tier_map.kept_layers),
            "hot_experts": sum(len(plan.hot) for plan in tier_map.layers.values()),
            "tail_experts": sum(len(plan.tail) for plan in tier_map.layers.values()),
            "map": tier_map.fingerprint,
            "weights": _mib(sum(method.quant_info.layer.nbytes for method in methods)),
            "workspace": _mib(workspace_bytes),
            "rows": rows,
            "role": "both" if role == "null" else role,
            "kernels": "+".join(sorted({method.kernel_path for method in methods})),
        }
        logger.info("%s: %s", NAME, " ".join(f"{key}={value}" for key, value in facts.items()))


def _mib(count: int) -> str:
    return f"{count / 2**20:.1f}MiB"
