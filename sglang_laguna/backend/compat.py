"""Everything of SGLang's that we wrap, or touch though it is private.

A renamed one must stop the server: SGLang would carry on without it, and might serve wrong numbers.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

import sglang
import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_laguna.errors import LagunaError

# Called with the original function, then that function's arguments.
Hook = Callable[..., Any]
Original = Callable[..., Any]

TESTED_VERSION = "0.5.23"
# Arguments that a supported release lacks, together with their feature.
_OPTIONAL_ARGUMENTS = {"enable_pdmux", "cuda_graph_persistence"}

_COMPONENTS = "sglang.srt.model_executor.model_runner_components"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_LOADER = "sglang.srt.model_loader.loader.DefaultModelLoader"

# Wrapped in every process.
RESOLVE_ARGUMENTS = "sglang.srt.arg_groups.pipeline.run_resolution_pipeline"
PUBLISH = "sglang.srt.runtime_context.publish"
# Wrapped in the processes of a server that has the flag.
READ_CONFIG = "sglang.srt.configs.model_config.get_config"
FIND_QUANTIZATION = "sglang.srt.configs.model_config.ModelConfig._parse_quant_hf_config"
# Wrapped in its workers.
INITIALIZE_MOE = "sglang.srt.layers.moe.utils.initialize_moe_config"
INITIALIZE_RUNNER = f"{_RUNNER}.initialize"
CHECK_BLOCKS = f"{_RUNNER}.check_quantized_moe_compatibility"
BUILD_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__"
DESCRIBE_EXPERTS = "sglang.srt.eplb.expert_location.ModelConfigForExpertLocation.from_model_config"
ITERATE_WEIGHTS = f"{_LOADER}._get_weights_iterator"
LOAD_WEIGHTS = f"{_LOADER}.load_weights_only"
BUILD_LINEAR = "sglang.srt.layers.linear.LinearBase.__init__"
BUILD_HEAD = "sglang.srt.layers.vocab_parallel_embedding.ParallelLMHead.__init__"
COMPUTE_LOGITS = "sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
BEGIN_UPDATE = f"{_UPDATER}.begin_weight_update"
CHECK_WEIGHTS = f"{_UPDATER}.check_weights"
# Wrapped in the workers of a server with all-to-all dispatch.
BUILD_ALL_TO_ALL_LAYER = "sglang.srt.layers.moe.ep_moe.layer.DeepEPMoE.__init__"
# Wrapped in those of a server that offloads experts, or moves them.
FORWARD = f"{_RUNNER}.forward"
PLACE_BY_RECORD = "sglang.srt.eplb.expert_location.ExpertLocationMetadata.init_by_eplb"
PLACE_BY_MAP = "sglang.srt.eplb.expert_location.ExpertLocationMetadata.init_by_mapping"
BUILD_BALANCER = "sglang.srt.eplb.eplb_manager.EPLBManager.__init__"
# Wrapped in the workers of a checkpoint that has tables in the row format.
_EMBEDDINGS = "sglang.srt.layers.vocab_parallel_embedding"
BUILD_EMBEDDING = f"{_EMBEDDINGS}.VocabParallelEmbedding.__init__"
LOAD_EMBEDDING = f"{_EMBEDDINGS}.VocabParallelEmbedding.weight_loader"
LOOK_UP = f"{_EMBEDDINGS}.VocabParallelEmbedding._embed_local_shard"
BUILD_NGRAMS = "sglang.srt.models.qwen4_exp.Qwen4ExpNGramEmbedding.__init__"
GATHER_FROM_HOST = "sglang.srt.models.qwen4_exp.Qwen4ExpPinnedHostEmbedding.gather"
# Wrapped in the workers of a model whose queries grow with their position.
_LATENT = "sglang.srt.models.deepseek_common.attention_forward_methods"
PREPARE_UNABSORBED = f"{_LATENT}.forward_mha.DeepseekMHAForwardMixin.forward_normal_prepare"
ATTEND_ABSORBED = f"{_LATENT}.forward_mla.DeepseekMLAForwardMixin.forward_absorb_core"
PREPARE_FUSED_ON_CPU = (
    f"{_LATENT}.forward_mla_fused_rope_cpu"
    ".DeepseekMLACpuForwardMixin.forward_absorb_fused_mla_rope_cpu_prepare"
)
# Called.
_FREE_HOST_BYTES = "sglang.srt.mem_cache.host_memory.available_host_memory_bytes"
_APPLY_HOOK = "sglang.srt.plugins.hook_registry.HookRegistry._apply_target"
_FLAGS = "sglang.srt.runtime_context.get_flags"
_PROCESS_RUNNER = "sglang.srt.layers.moe.utils.get_moe_runner_backend"
_KEEP_ONE_DRAFT_LAYER = f"{_LOADER}._filter_mtp_weights"
_RUNNER_FOR_QUANTIZATION = "sglang.srt.arg_groups.overrides._moe_runner_backend_quant_constraints"
_UPDATE_OBJECTION = f"{_COMPONENTS}.weight_updater._unsupported_derived_weight_cache_error"
_EXPORT_OBJECTION = (
    f"{_COMPONENTS}.weight_exporter.WeightExporter._weight_export_unsupported_reason"
)


def lost_hook(target: str) -> LagunaError:
    return LagunaError(
        f"The hook on {target} did not apply in SGLang {sglang.__version__}: "
        f"install SGLang {TESTED_VERSION}, or upgrade sglang-laguna."
    )


def register_hooks(hooks: Mapping[str, Hook]) -> None:
    """For SGLang to apply, once it has loaded every plugin."""
    _require(hooks)
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def apply_hooks(hooks: Mapping[str, Hook]) -> None:
    _require(hooks)
    # SGLang's `apply_hooks` hides errors, and skips a target that another plugin has patched.
    for target, hook in hooks.items():
        _find(_APPLY_HOOK)(target, [(HookType.AROUND, hook, None)])


def argument(arguments: Any, name: str, absent: object) -> object:
    """A server argument. One that was renamed would leave its feature on, unrefused."""
    if hasattr(arguments, name):
        return getattr(arguments, name)
    if name not in _OPTIONAL_ARGUMENTS:
        raise lost_hook(f"ServerArgs.{name}")
    return absent


def refuse_updates_and_exports(layer: Any, update_refusal: str, export_refusal: str) -> None:
    """SGLang answers such requests with these, if any of the model's modules has them."""
    layer._derived_weight_cache_error = update_refusal
    layer._weight_export_error = export_refusal
    model = SimpleNamespace(modules=lambda: [layer])
    if _find(_UPDATE_OBJECTION)(model) != update_refusal:
        raise lost_hook(_UPDATE_OBJECTION)
    if _find(_EXPORT_OBJECTION)(SimpleNamespace(get_model=lambda: model)) != export_refusal:
        raise lost_hook(_EXPORT_OBJECTION)


def set_kv_scale(attention: Any, kind: str, scale: torch.Tensor) -> None:
    """`kind` is `k_scale` or `v_scale`. Some backends read the tensor, and others the number."""
    for name, value in ((kind, torch.nn.Parameter(scale, False)), (f"{kind}_float", float(scale))):
        if not hasattr(attention, name):
            raise lost_hook(f"RadixAttention.{name}")
        setattr(attention, name, value)


def set_process_runner(backend: Any) -> None:
    """The one that SGLang's own MoE methods take."""
    _find(_FLAGS)().moe.runner_backend = backend
    if _find(_PROCESS_RUNNER)() != backend:
        raise lost_hook(_PROCESS_RUNNER)


def call_within(module: Any, scope: Callable[[], AbstractContextManager[Any]]) -> None:
    """Put every call of one module inside `scope`."""
    if type(module).__call__ is not torch.nn.Module.__call__:  # it might go round `forward`
        raise lost_hook(f"{type(module).__name__}.forward")
    forward = module.forward

    def within(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return forward(*args, **kwargs)

    module.forward = within


def run_quant_method(layer: Any) -> None:
    """Otherwise a `DeepEPMoE` takes older paths of its own."""
    layer.deprecate_flag = True


def can_run_all_to_all(layer: Any) -> bool:
    """Of those older paths, only W4AFP8's is left."""
    return bool(layer.deprecate_flag or layer.use_w4afp8)


def low_latency_tokens(layer: Any) -> int:
    """The most that a rank may send at once. Each transport has its own setting for it."""
    try:
        dispatcher = layer.dispatcher._inners[0]._low_latency_dispatcher
        return int(dispatcher.num_max_dispatch_tokens_per_rank)
    except AttributeError as error:
        raise lost_hook("the low-latency dispatcher") from error


def free_host_bytes() -> int:
    """Within any container's limit."""
    return int(_find(_FREE_HOST_BYTES)(allow_cgroup_fallback=True))


def fetch_rows_ahead(table: Any, ids: torch.Tensor, rows: range) -> Any:
    """What SGLang does before it reads a table in a file: stage a prefill's rows, or hint at them.

    Returns the staged rows and each id's place in them, or `None`.
    """
    if hasattr(table, "_gathers_on_host") and table._gathers_on_host(ids):  # 1.0.1
        return table._stage_rows(ids, rows.start, rows.stop)
    if table._file_prefetcher is not None:
        table._file_prefetcher.enqueue(ids, vocab_start=rows.start, vocab_end=rows.stop)
    return None


def is_in_row_store(table: Any) -> bool:
    """Under 1.0.1's `--enable-hi-engram`, which moves the rows there at the first lookup."""
    return hasattr(table, "_rows_initialized")


def wrap_lookup(table: Any, hook: Hook) -> None:
    table._embed_local_shard = partial(hook, table._embed_local_shard)


def keep_one_draft_layer(weights: Iterable[Any], prefix: str, index: int) -> Any:
    return _find(_KEEP_ONE_DRAFT_LAYER)(weights, prefix, index)


def stock_runner(quantization: str | None) -> str:
    """What SGLang makes of `--moe-runner-backend auto` for such weights on this card."""
    view = SimpleNamespace(
        moe_runner_backend="auto", moe_a2a_backend="none", quantization=quantization
    )
    return str(_find(_RUNNER_FOR_QUANTIZATION)(view).get("moe_runner_backend", "auto"))


def _find(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise lost_hook(target) from error


def _require(targets: Iterable[str]) -> None:
    for target in targets:
        _find(target)
