"""The entry point, which SGLang calls in each of its processes whatever the backend.

It adds the flag and two thin hooks. Everything else is imported and patched only in a server that
was given the flag. SGLang swallows a plugin's errors, so the backend's name is registered last,
in `worker.activate`: if a hook is lost, SGLang stops at a name that it does not know.
"""

from __future__ import annotations

from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.server_args import add_moe_runner_backend_choices, add_quantization_method_choices

from sglang_laguna.backend import EXL3, NAME, compat
from sglang_laguna.backend.launch import resolve_arguments


def register() -> None:
    compat.register_hooks({compat.RESOLVE_ARGUMENTS: resolve_arguments, compat.PUBLISH: _publish})
    add_moe_runner_backend_choices([NAME])
    add_quantization_method_choices([EXL3])


def _publish(original: compat.Original, server_args: Any, *args: Any, **kwargs: Any) -> Any:
    context = original(server_args, *args, **kwargs)
    if resolving_view(server_args).moe_runner_backend != NAME:
        return context
    if kwargs.get("role") == "scheduler":
        from sglang_laguna.backend.worker import activate

        activate()
    else:
        from sglang_laguna.backend.served import describe_when_asked

        describe_when_asked(resolving_view(server_args))
    return context
