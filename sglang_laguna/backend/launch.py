"""Checks in the launching process, so that a bad setting or file stops it before any worker."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.environ import envs
from sglang.srt.runtime_context import moe_ep_size_of, moe_tp_size_of

from sglang_laguna.backend import FLAG, NAME
from sglang_laguna.backend.refusals import check_arguments, refusal
from sglang_laguna.errors import LagunaError

if TYPE_CHECKING:
    from sglang_laguna.checkpoint.hybrid import Checkpoint


def resolve_arguments(original: Callable[[Any], None], server_args: Any) -> None:
    """Wraps SGLang's resolution of its arguments."""
    if server_args.moe_runner_backend != NAME:
        original(server_args)
        _refuse_hybrid_checkpoint(server_args)
        return

    arguments = resolving_view(server_args)
    check_arguments(arguments)
    if arguments.model_path.startswith("~"):
        declare_resolution(server_args, NAME, model_path=os.path.expanduser(arguments.model_path))
    if envs.SGLANG_USE_MODELSCOPE.get() and not os.path.isdir(arguments.model_path):
        raise refusal("ModelScope ids", "download the model, and give --model-path its folder")
    if arguments.speculative_moe_runner_backend is None:
        declare_resolution(server_args, NAME, speculative_moe_runner_backend="auto")
    # For a hub id this is the download, done once here and not in each worker.
    checkpoint = open_served_checkpoint(arguments)

    original(server_args)
    check_arguments(arguments)  # some flags switch others on
    if arguments.moe_runner_backend != NAME:
        raise refusal(
            f"settings that make SGLang choose {arguments.moe_runner_backend}",
            "remove --quantization and the other MoE flags",
        )
    _check_sharding(checkpoint, arguments)


def open_served_checkpoint(arguments: Any) -> Checkpoint:
    # Imported late, to cost a server on another backend nothing.
    from sglang_laguna.checkpoint.hybrid import open_checkpoint

    return open_checkpoint(
        arguments.model_path,
        revision=arguments.revision,
        cache_dir=arguments.download_dir,
        weights=arguments.load_format != "dummy",
    )


def _check_sharding(checkpoint: Checkpoint, arguments: Any) -> None:
    from sglang_laguna.checkpoint.sharding import Shard

    shard = Shard(tp_size=moe_tp_size_of(arguments), ep_size=moe_ep_size_of(arguments))
    shard.channels(checkpoint.spec.width)
    shard.experts(checkpoint.spec.num_experts)


def _refuse_hybrid_checkpoint(server_args: Any) -> None:
    """Some of SGLang's models would serve a compacted base with its tail experts uninitialised."""
    model_path = resolving_view(server_args).model_path
    if model_path.lower() in ("none", "dummy"):  # SGLang's names for no model
        return
    if getattr(model_config_of(server_args).hf_config, NAME, None):
        raise LagunaError(
            f"{Path(model_path, 'config.json')} describes a hybrid checkpoint, "
            f"whose tail experts no other backend can load: add {FLAG}."
        )
