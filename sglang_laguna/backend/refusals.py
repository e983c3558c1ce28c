"""Settings that the backend cannot honour, each refused by name."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from sglang_laguna.backend import FLAG, NAME, OFFLOAD_FLAG, compat
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.activation import FUNCTIONS
from sglang_laguna.models import rope
from sglang_laguna.models.family import ALL_TO_ALL
from sglang_laguna.models.heads import attention_splits
from sglang_laguna.models.spec import ModelSpec

if TYPE_CHECKING:
    from sglang_laguna.checkpoint.hybrid import Checkpoint


@dataclass(frozen=True)
class _Rule:
    field: str
    feature: str
    # The first is what to use instead, and stands in where an SGLang version lacks the field.
    accepted: tuple[object, ...] = (False, None)
    instead: str = ""  # follows the remedy


_OFFLOADING = "this kind of offloading"
_OUR_OFFLOADING = f", and give {OFFLOAD_FLAG}"
_UPDATES = "in-place weight updates"
_RULES = (
    _Rule("ep_dispatch_algorithm", "this choice between replicas", (None, "static", "dynamic")),
    _Rule("elastic_ep_backend", "elastic expert parallelism", (None, "none")),
    _Rule(
        "moe_a2a_backend",
        "this all-to-all dispatcher",
        ("none", None, *ALL_TO_ALL),
        f", or one of {', '.join(ALL_TO_ALL)}",
    ),
    _Rule("dwdp_size", "prefetching other ranks' experts", (1,)),
    _Rule("enforce_shared_experts_fusion", "fused shared experts"),
    _Rule("enable_waterfill", "fused shared experts"),
    _Rule("offload_group_size", _OFFLOADING, (-1, 0), _OUR_OFFLOADING),
    _Rule("enable_paged_experts", _OFFLOADING, instead=_OUR_OFFLOADING),
    _Rule("kt_weight_path", _OFFLOADING, instead=_OUR_OFFLOADING),
    _Rule("checkpoint_engine_wait_weights_before_ready", _UPDATES),
    _Rule("custom_weight_loader", _UPDATES, (None, [])),
    _Rule("startup_weight_load_mode", "loading weights after graph capture", ("serial",)),
    _Rule("weight_cache_mode", "the weight cache daemon", ("off",)),
    _Rule("load_format", "this load format", ("auto", "safetensors", "dummy")),
    _Rule("model_impl", "other model implementations", ("auto", "sglang")),
    _Rule("enable_torch_compile", "torch.compile"),
    _Rule("enable_nvidia_megakernel", "whole-model kernels"),
    # A graph holds addresses in the host's memory, and the kernels that our own settings chose.
    _Rule("cuda_graph_persistence", "graphs from an earlier start", (None,)),
    # All layers share one workspace, so two batches must not be in flight at once.
    _Rule("enable_two_batch_overlap", "two batches at once"),
    _Rule("enable_pdmux", "two batches at once"),
    _Rule("use_ray", "Ray workers"),  # they load no plugins
)
_ALL_TO_ALL_RULES = (
    _Rule("deepep_dispatcher_output_dtype", "this wire", ("bf16", "fp8", "auto"), " or fp8"),
    # The combine may then wait for signals from the down GEMM.
    _Rule("enable_single_batch_overlap", "overlapping the combine with other work"),
)


def refusal(feature: str, remedy: str) -> LagunaError:
    return LagunaError(f"{FLAG} does not support {feature}: {remedy}.")


def lora_refusal() -> LagunaError:
    return refusal("LoRA on experts", "give --lora-target-modules attention projections only")


def check_lora_targets(targets: Iterable[str]) -> None:
    if {"all", "gate_proj", "up_proj", "gate_up_proj", "down_proj"}.intersection(targets):
        raise lora_refusal()


def check_arguments(arguments: Any) -> None:
    """`arguments` has the fields of SGLang's `ServerArgs`."""
    if torch.version.hip:
        raise refusal("ROCm", "serve on an NVIDIA GPU of sm_80 or newer")
    _check_rules(arguments, _RULES)
    device = (arguments.device or "cuda").partition(":")[0]
    if device not in ("cuda", "cpu"):
        raise refusal("this device", "use --device cuda")
    if device == "cuda" and arguments.dtype in ("float", "float32"):
        raise refusal("fp32 activations on a GPU", "use --dtype bfloat16")
    check_lora_targets(arguments.lora_target_modules or ())
    if arguments.enable_memory_saver and not arguments.enable_weights_cpu_backup:
        # Released weights could only come back through an update.
        raise refusal(_UPDATES, "add --enable-weights-cpu-backup to --enable-memory-saver")
    if arguments.enable_eplb and arguments.cpu_offload_gb:
        raise refusal("moving offloaded experts", f"remove --enable-eplb or {OFFLOAD_FLAG}")
    if arguments.enable_eplb and arguments.enable_deterministic_inference:
        # Each rank rounds the sum of its own experts.
        raise refusal("equal bits while experts move", "remove --enable-eplb")
    if arguments.speculative_moe_runner_backend == NAME:
        raise refusal("hybrid draft models", "remove --speculative-moe-runner-backend")


def _has_own_draft(arguments: Any) -> bool:
    # For some families SGLang leaves the path of an MTP draft unset.
    draft = arguments.speculative_draft_model_path or (
        arguments.speculative_algorithm and arguments.model_path
    )
    return bool(draft == arguments.model_path)


def check_draft_format(arguments: Any) -> None:
    """The checkpoint is opened once, for the model and its MTP layers."""
    formats = {arguments.load_format, arguments.speculative_draft_load_format} - {None}
    if _has_own_draft(arguments) and len(formats) > 1 and formats != {"auto", "safetensors"}:
        raise refusal(
            "another load format for MTP layers", "remove --speculative-draft-load-format"
        )


def check_fused_rope(arguments: Any, spec: ModelSpec) -> None:
    """That kernel takes any scaling for YaRN, and its factor from the context's length."""
    config = rope.overridden(spec.text_config, json.loads(arguments.json_model_override_args))
    if arguments.enable_fused_qk_norm_rope and rope.is_scaled(rope.stated(config)):
        raise refusal("scaled RoPE in a fused kernel", "remove --enable-fused-qk-norm-rope")


def check_kept_layers(checkpoint: Checkpoint) -> None:
    spec = checkpoint.spec
    if not (spec.family.loads_only_stacks and checkpoint.layout.opened):
        return
    for layer in checkpoint.kept_layers:
        if not all(name in checkpoint.tensors for name in spec.stacked_names(layer)):
            raise LagunaError(
                f"{checkpoint.model_dir}: the experts of layer {layer} are no trellises and are "
                "stored one by one, but SGLang takes this model's only in stacks: "
                "use a pack in which every layer's experts are quantized."
            )


def check_all_to_all(arguments: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
    backend, own_draft = arguments.moe_a2a_backend or "none", _has_own_draft(arguments)
    hybrid_draft = own_draft and set(checkpoint.spec.draft_layers).intersection(checkpoint.layers)
    if hybrid_draft and arguments.speculative_moe_a2a_backend not in (None, "none", backend):
        raise refusal(
            "another all-to-all dispatcher for MTP layers", "remove --speculative-moe-a2a-backend"
        )
    if backend == "none":
        return
    if backend not in (known := checkpoint.spec.family.all_to_all):
        raise refusal(
            f"{backend} for {checkpoint.config['model_type']}, "
            "whose class in SGLang has no branch for that all-to-all dispatcher",
            f"use --moe-a2a-backend {' or '.join((*known, 'none'))}",
        )
    _check_rules(arguments, _ALL_TO_ALL_RULES)
    if backend != "deepep" and arguments.deepep_mode != "low_latency":
        raise refusal(f"normal mode, which {backend} lacks", "use --deepep-mode low_latency")
    if dtype != torch.bfloat16:
        raise refusal(f"all-to-all dispatch of {dtype}", "use --dtype bfloat16")


def check_heads(checkpoint: Checkpoint, ranks: int) -> None:
    """SGLang would stop at an assertion, or on a CPU add heads, which a norm over all would see."""
    config = checkpoint.spec.text_config
    if not attention_splits(config, ranks):
        sizes = [size for size in range(1, ranks) if attention_splits(config, size)]
        raise LagunaError(
            f"{checkpoint.model_dir / 'config.json'}: its attention heads cannot be divided over "
            f"{ranks} ranks; use --tp-size {sizes[-1]}, or add data-parallel attention."
        )


def _check_rules(arguments: Any, rules: Iterable[_Rule]) -> None:
    for rule in rules:
        default = rule.accepted[0]
        if compat.argument(arguments, rule.field, default) not in rule.accepted:
            flag = "--" + rule.field.replace("_", "-")
            remedy = f"use {flag} {default}" if default else f"remove {flag}"
            raise refusal(rule.feature, remedy + rule.instead)


def check_sizes(
    checkpoint: Checkpoint, index: int, given: Mapping[str, Any], replicas: int
) -> None:
    """`given` holds the arguments with which a `FusedMoE` is being built."""
    spec = checkpoint.spec
    experts = given["num_experts"] - given.get("num_fused_shared_experts", 0)
    if experts - replicas == spec.experts_in(index):  # not every class counts them
        experts -= replicas
    built = experts, given["hidden_size"], given["intermediate_size"]
    if built != (stored := (spec.experts_in(index), spec.hidden, spec.width)):
        raise LagunaError(
            f"{checkpoint.model_dir / 'config.json'} gives experts, hidden size and width as "
            f"{stored}, but SGLang built layer {index} with {built}: "
            "remove --json-model-override-args."
        )


def check_layer(layer: Any, spec: ModelSpec) -> None:
    """`layer` is a `FusedMoE` whose runner config is set."""
    config = layer.moe_runner_config
    use_stock = "serve this model with another --moe-runner-backend"
    if config.num_fused_shared_experts:
        raise refusal("fused shared experts", "add --disable-shared-experts-fusion")
    if layer.with_bias != spec.family.biased:
        raise refusal("expert biases that differ from the checkpoint's family's", use_stock)
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    is_swiglu = config.activation == "silu" and config.is_gated
    is_modified = (alpha, limit, config.swiglu_limit) != (None, None, None)
    if (
        config.activation not in FUNCTIONS
        or config.is_gated != ("gate" in spec.projections)
        or (is_modified and not is_swiglu)
        or (alpha is not None and limit is None)
        or config.gemm1_beta not in (None, None if alpha is None else 1)
    ):
        raise refusal(f"this form of the activation {config.activation}", use_stock)


WEIGHT_UPDATE_REFUSAL = str(refusal(_UPDATES, "restart the server on the new checkpoint"))
WEIGHT_EXPORT_REFUSAL = str(refusal("exporting weights", "copy the checkpoint's files"))
WEIGHT_CHECK_REFUSAL = str(refusal("/weights_checker", "run sglang-laguna verify on the files"))
