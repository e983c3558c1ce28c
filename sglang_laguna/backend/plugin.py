"""The entry point, which SGLang calls in each of its processes whatever the backend.

It adds the flag and two thin hooks. Everything else is imported and patched only in a worker that
was given the flag. SGLang swallows a plugin's errors, so the backend's name is registered last,
in `worker.activate`: if a hook is lost, SGLang stops at a name that it does not know.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.server_args import add_moe_runner_backend_choices

from sglang_laguna.backend import NAME
from sglang_laguna.backend.hooks import Hook, require_targets
from sglang_laguna.backend.launch import resolve_arguments


def register() -> None:
    hooks: dict[str, Hook] = {
        "sglang.srt.arg_groups.pipeline.run_resolution_pipeline": resolve_arguments,
        "sglang.srt.runtime_context.publish": _publish,
    }
    require_targets(hooks)
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    add_moe_runner_backend_choices([NAME])


def _publish(original: Callable[..., Any], server_args: Any, *args: Any, **kwargs: Any) -> Any:
    context = original(server_args, *args, **kwargs)
    if server_args.moe_runner_backend == NAME and kwargs.get("role") == "scheduler":
        from sglang_laguna.backend.worker import activate

        activate()
    return context
