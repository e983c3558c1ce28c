"""Wrapping SGLang's functions, so that a failure is an error and not a line in the log."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_laguna.errors import LagunaError

# Called with the original function, then that function's arguments.
Hook = Callable[..., Any]


def lost_hook(target: str) -> LagunaError:
    return LagunaError(
        f"The hook on {target} did not apply in SGLang {sglang.__version__}: "
        "install SGLang 0.5.23, or upgrade sglang-laguna."
    )


def require_targets(targets: Iterable[str]) -> None:
    for target in targets:
        try:
            pkgutil.resolve_name(target)
        except (ImportError, AttributeError) as error:
            raise lost_hook(target) from error


def apply_now(hooks: Mapping[str, Hook]) -> None:
    require_targets(hooks)
    # `apply_hooks` hides errors, and skips a target that another plugin has already patched.
    for target, hook in hooks.items():
        HookRegistry._apply_target(target, [(HookType.AROUND, hook, None)])
