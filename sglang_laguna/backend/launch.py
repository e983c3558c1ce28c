"""Checks in the launching process, so that a bad setting or file stops it before any worker."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.environ import envs
from sglang.srt.runtime_context import attn_tp_size_of, moe_ep_size_of, moe_tp_size_of

from sglang_laguna.backend import EXL3, FLAG, NAME, compat
from sglang_laguna.backend.attention import check_attention, runs_all_attention
from sglang_laguna.backend.refusals import (
    check_all_to_all,
    check_arguments,
    check_draft_format,
    check_fused_rope,
    check_heads,
    check_kept_layers,
    refusal,
)
from sglang_laguna.checkpoint.description import SLICED_KEY, is_exl3
from sglang_laguna.environment import unknown_settings, wants_packed_linears
from sglang_laguna.errors import LagunaError

# SGLang's words for a `quant_method` that it has not heard of.
_UNKNOWN_EXL3 = "Unknown quantization method: exl3"


def resolve_arguments(original: Callable[[Any], None], server_args: Any) -> None:
    """Wraps SGLang's resolution of its arguments."""
    if server_args.quantization == EXL3:
        _choose_runner(server_args)
    if resolving_view(server_args).moe_runner_backend == NAME:
        _resolve_hybrid(original, server_args)
        return
    try:
        original(server_args)
    except ValueError as error:
        if _UNKNOWN_EXL3 in str(error):
            raise _needs_flag(server_args, "an EXL3 checkpoint") from None
        raise
    _refuse_hybrid_checkpoint(server_args)


def _choose_runner(server_args: Any) -> None:
    """`--quantization exl3` stands for our flag. SGLang's own modules are told of no EXL3."""
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    runner = server_args.moe_runner_backend
    if runner != NAME and EXL3 in QUANTIZATION_METHODS:  # it is another plugin's
        return
    if runner not in ("auto", NAME):
        raise LagunaError(
            f"--quantization {EXL3} runs on {NAME}: remove --moe-runner-backend {runner}."
        )
    declare_resolution(server_args, NAME, moe_runner_backend=NAME, quantization=None)
    if server_args.speculative_draft_model_quantization == EXL3:
        declare_resolution(server_args, NAME, speculative_draft_model_quantization=None)


def _resolve_hybrid(original: Callable[[Any], None], server_args: Any) -> None:
    # Imported late, to cost a server on another backend nothing.
    from sglang_laguna.backend import offload_limits
    from sglang_laguna.backend.fused_qkv import check_fused_qkv
    from sglang_laguna.backend.served import open_served_checkpoint
    from sglang_laguna.backend.text_only import text_only_overrides
    from sglang_laguna.checkpoint.placement import Placement, with_replicas

    for warning in unknown_settings():
        logging.getLogger(__name__).warning("%s: %s", NAME, warning)
    arguments = resolving_view(server_args)
    check_arguments(arguments)
    if arguments.model_path.startswith("~"):
        declare_resolution(server_args, NAME, model_path=os.path.expanduser(arguments.model_path))
    # Workers know the checkpoint's own MTP layers by the path's spelling.
    if _is_same_folder(arguments.speculative_draft_model_path, arguments.model_path):
        declare_resolution(server_args, NAME, speculative_draft_model_path=arguments.model_path)
    if envs.SGLANG_USE_MODELSCOPE.get() and not os.path.isdir(arguments.model_path):
        raise refusal("ModelScope ids", "download the model, and give --model-path its folder")
    choose_draft_runner = arguments.speculative_moe_runner_backend is None
    if choose_draft_runner:
        declare_resolution(server_args, NAME, speculative_moe_runner_backend="auto")
    declare_resolution(server_args, NAME, disable_shared_experts_fusion=True)
    offloaded = offload_limits.take_over_flag(server_args, _cards(arguments))
    _check_kernels(arguments)
    _check_attention(arguments)
    # For a hub id this is the download, done once here and not in each worker.
    checkpoint = open_served_checkpoint(arguments)
    for warning in checkpoint.layout.notes:
        logging.getLogger(__name__).warning("%s: %s", NAME, warning)
    _check_plain_json(checkpoint.model_dir / "config.json")
    check_kept_layers(checkpoint)
    _check_libraries(arguments, checkpoint, offloaded > 0)
    _avoid_fp8_attention_inputs(server_args, checkpoint)
    if overrides := text_only_overrides(checkpoint, arguments.json_model_override_args):
        declare_resolution(server_args, NAME, json_model_override_args=overrides)
    if checkpoint.spec.family.served_as and arguments.load_format == "auto":
        # By the folder's name, SGLang would expect Mistral's own format.
        declare_resolution(server_args, NAME, load_format="safetensors")
    if checkpoint.snapshot:
        _pin_commit(server_args, checkpoint.snapshot.commit)

    original(server_args)
    if (arguments.quantization, arguments.moe_a2a_backend) == ("minimax_m3_nvfp4", "megamoe"):
        raise refusal(
            "megamoe, which SGLang chooses on Blackwell for the NVFP4 form of MiniMax-M3.1",
            "serve a pack whose other weights are 16-bit or trellis",
        )
    check_arguments(arguments)  # some flags switch others on
    check_draft_format(arguments)
    check_fused_rope(arguments, checkpoint.spec)
    check_all_to_all(arguments, checkpoint, model_config_of(server_args).dtype)
    if arguments.quantization == "mxfp8" and server_args.quantization in (None, EXL3):
        # SGLang picks a runner for such experts, but here only the other weights are MXFP8.
        declare_resolution(server_args, NAME, moe_runner_backend=NAME)
    if arguments.moe_runner_backend != NAME:
        raise refusal(
            f"settings that make SGLang choose {arguments.moe_runner_backend}",
            "remove --quantization and the other MoE flags",
        )
    tp_size, ep_size = moe_tp_size_of(arguments), moe_ep_size_of(arguments)
    slots = with_replicas(checkpoint.spec.num_experts, arguments.ep_num_redundant_experts)
    placement = Placement(tp_size=tp_size, ep_size=ep_size, slots=slots)
    checkpoint.check_placement(placement)
    if offloaded:
        offload_limits.check_offloading(arguments, offloaded, checkpoint, placement)
    if arguments.enable_eplb and (tp_size > 1 or arguments.pp_size > 1):
        # SGLang's balancer takes a process's rank for its EP rank.
        raise refusal(
            "--enable-eplb beside other kinds of parallel experts",
            "make --ep-size equal --tp-size, with --pp-size 1",
        )
    check_heads(checkpoint, attn_tp_size_of(arguments))
    check_fused_qkv(checkpoint, attn_tp_size_of(arguments))
    if arguments.speculative_draft_model_path:
        draft = _checked_draft_config(server_args)
        if choose_draft_runner:
            runner = compat.stock_runner(draft.quantization)
            declare_resolution(server_args, NAME, speculative_moe_runner_backend=runner)


def _avoid_fp8_attention_inputs(server_args: Any, checkpoint: Any) -> None:
    """On sm_100, SGLang hands DeepSeek-V4.1's projections inputs that only FP8 layers can take."""
    layout, chosen = checkpoint.layout, resolving_view(server_args).dsv4_attn_backend
    has_trellis = any(module.endswith((".wq_a", ".wkv", ".wo_b")) for module in layout.dense)
    is_fp8 = layout.other_quantization and not has_trellis
    if checkpoint.config["model_type"] != "deepseek_v41" or is_fp8:
        return
    if chosen == "flashmla_mega":
        raise refusal(f"{chosen} where attention is not FP8", "use --dsv4-attn-backend flashmla")
    if chosen == "auto":
        declare_resolution(server_args, NAME, dsv4_attn_backend="flashmla")


def _is_same_folder(first: str | None, second: str) -> bool:
    folders = [os.path.expanduser(path or "") for path in (first, second)]
    return all(map(os.path.isdir, folders)) and os.path.samefile(*folders)


def _check_plain_json(path: Path) -> None:
    """Our reader takes more encodings than that of transformers, which would not say why."""
    try:
        json.loads(path.read_text("utf-8"))
    except ValueError:
        raise LagunaError(
            f"{path}: SGLang reads only UTF-8 without a byte-order mark; save the file that way."
        ) from None


def _check_kernels(arguments: Any) -> None:
    """A worker would find these faults only after the download."""
    from sglang_laguna.ops import settings

    settings.wants_portable()
    settings.wants_int8()
    wants_packed_linears()
    for arch in _archs(arguments):
        from sglang_laguna.ops.jit import require_compiler

        require_compiler(arch)


def _check_attention(arguments: Any) -> None:
    from sglang_laguna.backend.served import open_described

    if archs := [arch for arch in _archs(arguments) if not runs_all_attention(arch)]:
        model_type = open_described(arguments).config["model_type"]
        for arch in archs:
            check_attention(model_type, arch, arguments)


def _check_libraries(arguments: Any, checkpoint: Any, offloads: bool) -> None:
    """A worker would miss one only after loading the other weights."""
    for arch in _archs(arguments):
        from sglang_laguna.ops.jit import linear_targets, lone_target, require_library, targets_for

        experts = targets_for(arch, list(map(checkpoint.encodings_in, checkpoint.layers)))
        cache = [lone_target(arch, "offload")] * offloads
        for target in (*experts, *linear_targets(arch, checkpoint.linear_encodings), *cache):
            require_library(target)


def _archs(arguments: Any) -> list[int]:
    from sglang_laguna.ops.cuda import card_arch

    return sorted(set(map(card_arch, _cards(arguments))))


def _cards(arguments: Any) -> list[int]:
    """Those that this node's workers will take."""
    import torch

    if not ((arguments.device or "cuda").startswith("cuda") and torch.cuda.is_available()):
        return []
    workers = max(1, arguments.tp_size * arguments.pp_size // arguments.nnodes)
    first = arguments.base_gpu_id
    others = range(first, torch.cuda.device_count(), max(1, arguments.gpu_id_step))[1:workers]
    return [first, *others]


def _pin_commit(server_args: Any, commit: str) -> None:
    """A branch may move before the workers start."""
    from sglang_laguna.storage.hub import COMPANIONS, EXTRA_TEMPLATES, Snapshot

    arguments = resolving_view(server_args)
    model, tokenizer = arguments.model_path, arguments.tokenizer_path
    pinned = {"revision": commit}
    if tokenizer not in (None, model) and not os.path.exists(tokenizer):
        # SGLang would look for the model's commit in the tokenizer's repository.
        wanted = [*COMPANIONS, EXTRA_TEMPLATES]
        snapshot = Snapshot.open(tokenizer, arguments.revision, arguments.download_dir, wanted)
        pinned["tokenizer_path"] = str(snapshot.folder)
    if arguments.speculative_draft_model_path == model:
        pinned["speculative_draft_model_revision"] = (
            arguments.speculative_draft_model_revision or commit
        )
    declare_resolution(server_args, NAME, **pinned)


def _checked_draft_config(server_args: Any) -> Any:
    from sglang.srt.configs.model_config import ModelConfig

    arguments = resolving_view(server_args)
    path, revision = (
        arguments.speculative_draft_model_path,
        arguments.speculative_draft_model_revision,
    )
    foreign = refusal(
        "a draft with trellis experts from another checkpoint",
        "remove --speculative-draft-model-path, or give it a draft that SGLang itself can load",
    )
    try:
        draft = ModelConfig.from_server_args(
            server_args, model_path=path, model_revision=revision, is_draft_model=True
        )
    except ValueError as error:
        if _UNKNOWN_EXL3 in str(error):
            raise foreign from None
        raise
    if path != arguments.model_path and _has_trellis_experts(draft):
        raise foreign
    return draft


def _refuse_hybrid_checkpoint(server_args: Any) -> None:
    if resolving_view(server_args).model_path.lower() in ("none", "dummy"):  # names for no model
        return
    if _has_trellis_experts(model_config_of(server_args)):
        raise _needs_flag(server_args, "a hybrid checkpoint")


def _has_trellis_experts(model: Any) -> bool:
    """Some of SGLang's models would serve such a `ModelConfig` with them uninitialised."""
    if model.quantization == "exl3":  # SGLang accepted it, so another plugin reads EXL3
        return False
    return any(
        getattr(config, NAME, None)
        or getattr(config, SLICED_KEY, None)
        or is_exl3(getattr(config, "quantization_config", None))
        for config in (model.hf_config, model.hf_text_config)
    )


def _needs_flag(server_args: Any, kind: str) -> LagunaError:
    return LagunaError(
        f"{Path(resolving_view(server_args).model_path, 'config.json')} describes {kind}, "
        f"whose trellis experts no other backend can load: add {FLAG}."
    )
