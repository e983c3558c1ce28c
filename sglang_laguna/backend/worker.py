"""The hooks of a worker that serves a checkpoint with trellis experts."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import MoeRunnerBackend, get_moe_a2a_backend
from sglang.srt.managers.io_struct import BeginWeightUpdateReqOutput, CheckWeightsReqOutput
from sglang.srt.runtime_context import get_exec, get_model, get_parallel, get_server_args
from sglang.srt.utils.model_file_verifier import verify

from sglang_laguna.backend import NAME, all_to_all, compat
from sglang_laguna.backend.balancing import Balancing
from sglang_laguna.backend.compat import Hook, Original, lost_hook
from sglang_laguna.backend.expert_location import ExpertLocations, placed_experts
from sglang_laguna.backend.foreign_draft import requiring_draft_weights
from sglang_laguna.backend.kv_scales import has_scaled_cache, keep_given_scales, load_kv_scales
from sglang_laguna.backend.linear import compute_logits
from sglang_laguna.backend.linear_source import LinearSource
from sglang_laguna.backend.method import HybridMoeMethod
from sglang_laguna.backend.offload_limits import host_share, offloaded_gib
from sglang_laguna.backend.offloading import Offloading
from sglang_laguna.backend.packed import packed_modules
from sglang_laguna.backend.query_scale import query_scale_hooks
from sglang_laguna.backend.refusals import (
    WEIGHT_CHECK_REFUSAL,
    WEIGHT_UPDATE_REFUSAL,
    check_arguments,
    check_lora_targets,
    check_sizes,
)
from sglang_laguna.backend.residence import Residence
from sglang_laguna.backend.row_source import RowSource, row_hooks
from sglang_laguna.backend.runner import register_runner
from sglang_laguna.backend.served import open_served_checkpoint
from sglang_laguna.backend.source import ExpertSource
from sglang_laguna.backend.summary import export_metrics, linear_fields, log_fields, uses_int8
from sglang_laguna.backend.uneven import naming_uneven_shares
from sglang_laguna.backend.unloaded import requiring_every_weight
from sglang_laguna.backend.warmup import planned_rows, warm_up, warm_up_linears
from sglang_laguna.backend.weights import NamedTensor, in_sglangs_names, sglang_share
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT
from sglang_laguna.ops.cuda import expect_encodings
from sglang_laguna.ops.linear import expect_linear_encodings
from sglang_laguna.ops.settings import ACTIVATIONS_SETTING, wants_int8

logger = logging.getLogger(__name__)


@cache
def activate() -> None:
    arguments = resolving_view(get_server_args())
    check_arguments(arguments)
    checkpoint = open_served_checkpoint(arguments)
    expect_encodings(checkpoint.encodings)
    expect_linear_encodings(checkpoint.linear_encodings)
    packed = packed_modules(checkpoint, arguments)
    residence, dummy = _residence(arguments, checkpoint), arguments.load_format == "dummy"
    worker = Worker(checkpoint, packed, arguments.model_path, dummy, residence)
    compat.apply_hooks(worker.hooks() | residence.hooks())
    if arguments.moe_a2a_backend not in (None, "none"):
        compat.apply_hooks({compat.BUILD_ALL_TO_ALL_LAYER: worker.build_all_to_all_layer})
    compat.apply_hooks(row_hooks(checkpoint, lambda: worker.build.rows if worker.build else None))
    compat.apply_hooks(query_scale_hooks(checkpoint.spec))
    all_to_all.register_all_to_all()
    register_runner()


def _residence(arguments: Any, checkpoint: Checkpoint) -> Residence:
    if gib := offloaded_gib(get_server_args()):
        return Offloading(checkpoint, gib, host_share(arguments, checkpoint))
    return Balancing() if arguments.enable_eplb else Residence()


@dataclass(frozen=True)
class Build:
    """A model that SGLang is building."""

    runner: Any
    source: ExpertSource | None  # `None` for a draft from another checkpoint
    linears: LinearSource
    rows: RowSource
    mtp: bool  # it is the checkpoint's MTP layers

    def trellis_weight(self, module: str) -> torch.Tensor:
        source = self.rows if module in self.rows.tables else self.linears
        device, dtype = torch.device(self.runner.device), self.runner.model_config.dtype
        return source.weight(module, device, dtype)


class Worker:
    def __init__(
        self,
        checkpoint: Checkpoint,
        packed: list[str],
        model_path: str,
        dummy: bool,
        residence: Residence,
    ) -> None:
        self.packed, self.residence = packed, residence
        self.checkpoint, self.model_path, self.dummy = checkpoint, model_path, dummy
        self.build: Build | None = None
        self.locations = ExpertLocations(checkpoint.spec)
        self._architectures: list[str] = []  # the target's, which is built first

    def hooks(self) -> dict[str, Hook]:
        return {
            compat.INITIALIZE_MOE: self.choose_stock_backend,
            compat.INITIALIZE_RUNNER: self.initialize,
            compat.CHECK_BLOCKS: self.check_stock_blocks,
            compat.BUILD_LAYER: self.build_layer,
            compat.BUILD_LINEAR: self.build_linear,
            compat.BUILD_HEAD: self.build_head,
            compat.COMPUTE_LOGITS: compute_logits,
            compat.DESCRIBE_EXPERTS: self.locations.describe_model,
            compat.PLACE_BY_MAP: self.locations.check_map,
            compat.ITERATE_WEIGHTS: self.iterate_weights,
            compat.LOAD_WEIGHTS: self.load_weights,
            compat.BEGIN_UPDATE: self.refuse_update,
            compat.CHECK_WEIGHTS: self.refuse_check,
        }

    def choose_stock_backend(self, original: Original) -> None:
        """Stock methods read the process's backend and misbehave under a name they do not know.

        Hybrid layers carry their own runner, so kept layers can have the process's setting.
        """
        original()
        layout = self.checkpoint.layout
        modelopt = layout.flavour is MODELOPT
        # Left to itself, ModelOpt's method picks a runner that only some Blackwell cards have.
        marlin = modelopt and self.checkpoint.kept_layers
        compat.set_process_runner(MoeRunnerBackend.MARLIN if marlin else MoeRunnerBackend.AUTO)

    def initialize(self, original: Original, runner: Any, *args: Any, **kwargs: Any) -> None:
        architectures = list(runner.model_config.hf_config.architectures)
        if not runner.is_draft_worker:
            self._architectures = architectures
        is_ours = not runner.is_draft_worker or runner.model_config.model_path == self.model_path
        # A draft runs several times a step, and its router ignores the placement.
        residence = Residence() if runner.is_draft_worker else self.residence
        source = ExpertSource(self.checkpoint, self.dummy, residence) if is_ours else None
        mtp = architectures != self._architectures
        packed = self.packed if is_ours else ()
        linears = LinearSource(self.checkpoint, packed, mtp, is_ours)
        rows = RowSource(self.checkpoint, resolving_view(get_server_args()), mtp, is_ours)
        build = self.build = Build(runner, source, linears, rows, mtp)
        try:
            with naming_uneven_shares(runner.model_config.model_path):
                original(runner, *args, **kwargs)
        finally:
            self.build = None
        self.locations.name_layers_to_recorder(runner)
        if source:
            self._finish(build, residence)

    def check_stock_blocks(self, original: Original, runner: Any) -> None:
        """Where any weights are block FP8, SGLang wants every expert cut into whole blocks."""
        layers = (module for module in runner.model.modules() if isinstance(module, FusedMoE))
        if not all(isinstance(layer.quant_method, HybridMoeMethod) for layer in layers):
            original(runner)

    def build_layer(self, original: Original, *args: Any, **kwargs: Any) -> None:
        if self.build is None:
            raise lost_hook(compat.INITIALIZE_RUNNER)
        call = inspect.signature(original).bind(*args, **kwargs)
        given, spec = call.arguments, self.checkpoint.spec
        index = self._index(self.build, given["layer_id"])
        if self.build.source and self._is_hybrid(index):
            check_sizes(self.checkpoint, index, given, get_exec().moe.ep_num_redundant_experts)
            given["quant_method"] = HybridMoeMethod(self.build.source, index)
            # SGLang insists on even shares, but only the method cuts these experts.
            given["intermediate_size"] += -spec.width % get_parallel().moe_tp_size
        if not self.build.runner.is_draft_worker:
            slots = placed_experts(index, spec.num_experts)
            # Several classes leave the replicas out, though their routers choose them.
            if given["num_experts"] == spec.num_experts:
                given["num_experts"] = len(slots)
        original(*call.args, **call.kwargs)

    def build_linear(self, original: Original, *args: Any, **kwargs: Any) -> None:
        build = partial(self.build.linears.build_linear, original) if self.build else original
        build(*args, **kwargs)

    def build_head(self, original: Original, *args: Any, **kwargs: Any) -> None:
        build = partial(self.build.linears.build_head, original) if self.build else original
        build(*args, **kwargs)

    def build_all_to_all_layer(self, original: Original, layer: Any, **given: Any) -> None:
        if (build := self.build) is None:
            raise lost_hook(compat.INITIALIZE_RUNNER)
        if build.source and self._is_hybrid(self._index(build, given["layer_id"])):
            all_to_all.build_hybrid_layer(layer, given)
        else:
            original(layer, **given)
            all_to_all.check_stock_layer(layer, build.runner.is_draft_worker)

    def iterate_weights(self, original: Original, loader: Any, source: Any, **kwargs: Any) -> Any:
        """SGLang would download every tier, and open every expert's tensors on every rank."""
        build = self.build
        if not (build and build.source and source.model_or_path == self.model_path):
            return original(loader, source, **kwargs)
        if (checksums := get_model().model_checksum) is not None:
            folder = str(self.checkpoint.model_dir)
            verify(model_path=folder, checksums_source=checksums or self.model_path)
        mapped = not get_model().weight_loader_disable_mmap
        weights = sglang_share(self.checkpoint, build.mtp, build.trellis_weight, mapped)
        if (layer := loader.load_config.draft_model_idx) is not None:
            return compat.keep_one_draft_layer(weights, source.prefix, layer)
        return ((source.prefix + name, tensor) for name, tensor in weights)

    def load_weights(
        self,
        original: Original,
        model: Any,
        weights: Iterable[NamedTensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.build:
            return original(model, weights, *args, **kwargs)
        if not self.build.source:
            with requiring_draft_weights(model, weights, self.build.runner) as reading:
                return original(model, iter(reading), *args, **kwargs)
        runner, linears, mtp = self.build.runner, self.build.linears, self.build.mtp
        self.build.rows.begin(model)
        with requiring_every_weight(model, weights, self.checkpoint, runner, mtp) as reading:
            result = original(
                model, in_sglangs_names(self.checkpoint.spec, reading), *args, **kwargs
            )
            linears.finish(model, runner.model_config.is_multimodal)
            reading.note_unread([*linears.unused(), *self.build.rows.unused()])
        return result

    def refuse_update(self, original: Original, *args: Any) -> BeginWeightUpdateReqOutput:
        return BeginWeightUpdateReqOutput(success=False, message=WEIGHT_UPDATE_REFUSAL)

    def refuse_check(self, original: Original, *args: Any) -> CheckWeightsReqOutput:
        """SGLang's checksums would leave out whatever is packed, and its reset needs an update."""
        return CheckWeightsReqOutput(success=False, message=WEIGHT_CHECK_REFUSAL)

    def _index(self, build: Build, layer_id: int) -> int:
        """The checkpoint's number for a layer."""
        count = self.checkpoint.spec.num_layers
        if build.mtp and layer_id < count:  # most MTP models count from zero
            return layer_id + count + int(build.runner.draft_model_idx or 0)
        return layer_id

    def _is_hybrid(self, index: int) -> bool:
        checkpoint = self.checkpoint
        if index < checkpoint.spec.num_layers and index not in checkpoint.kept_layers:
            checkpoint.forms(index)  # refuses a layer that config.json does not make sparse
        return index in checkpoint.layout.forms

    def _finish(self, build: Build, residence: Residence) -> None:
        runner = build.runner
        layers = self._hybrid_layers(build)
        if runner.lora_manager:  # an adapter's own config may name more than the flags did
            check_lora_targets(runner.lora_manager.target_modules)
        ours_to_scale = not (self.dummy or build.mtp or self.checkpoint.spec.family.loads_kv_scales)
        if ours_to_scale and has_scaled_cache(runner.kv_cache_dtype, get_model().kv_cache_dtype):
            # SGLang reads that file only if the cache's type is given too.
            if get_model().quantization_param_path and get_model().kv_cache_dtype == "fp8_e4m3":
                keep_given_scales(runner.model, get_model().quantization_param_path)
            elif scaled := load_kv_scales(runner.model, self.checkpoint):
                logger.info("%s: loaded the FP8 KV-cache scales of %d layers", NAME, scaled)
        rows = planned_rows()
        warm_up_linears(runner.model, rows)
        if layers:  # a pipeline stage may hold none
            methods = [layer.quant_method for layer in layers]
            top_k = layers[0].top_k or self.checkpoint.spec.top_k  # OLMoE's class gives none
            with residence.warming_up():
                workspace = warm_up(layers, rows, top_k)
                if not get_moe_a2a_backend().is_none():
                    all_to_all.warm_up_low_latency(layers, top_k)
            fields = log_fields(
                self.checkpoint,
                methods,
                build.mtp,
                rows,
                workspace.nbytes,
                linear_fields(runner.model, build.linears),
            )
            if wants_int8() and not uses_int8(methods):
                logger.warning(
                    "%s: %s=int8 has no effect: it needs mul1 experts, and deterministic mode off.",
                    NAME,
                    ACTIVATIONS_SETTING,
                )
            line = " ".join(f"{key}={value}" for key, value in fields.items())
            logger.info("%s%s: %s", NAME, " draft" if runner.is_draft_worker else "", line)
            export_metrics(fields, residence, runner.is_draft_worker)

    def _hybrid_layers(self, build: Build) -> list[Any]:
        runner, checkpoint = build.runner, self.checkpoint
        layers = [module for module in runner.model.modules() if isinstance(module, FusedMoE)]
        hybrid = [layer for layer in layers if isinstance(layer.quant_method, HybridMoeMethod)]
        if build.mtp:
            all_hybrid = set(checkpoint.spec.draft_layers) <= set(checkpoint.layers)
            lost = bool(checkpoint.spec.draft_layers) and all_hybrid and hybrid != layers
        else:
            stage = range(runner.layer_info.start_layer, runner.layer_info.end_layer)
            wanted = set(stage).intersection(checkpoint.spec.sparse_layers, checkpoint.layers)
            lost = {layer.quant_method.index for layer in hybrid} != wanted
        if lost:
            raise lost_hook(compat.BUILD_LAYER)
        return hybrid
