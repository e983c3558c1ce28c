"""What the fork server of `warm.py` imports. Only it and its forks may import this."""

import gc
import inspect
import os
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

MODULES = (
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.registry",
    "sglang.srt.entrypoints.http_server",
    "sglang_laguna.checkpoint.hybrid",
    "sglang_laguna.ops.layer",
    "sglang_laguna.ops.linear",
    "sglang_laguna.ops.moe",
    "sglang_laguna.testing.check",
    "pytest",
)

Environment = type(os.environ)
settings_read = set()


def _noting(environment, name, read=Environment.__getitem__):
    if not any(name is it for it in _listed):
        settings_read.add(name)
    return read(environment, name)


def _listing(environment, names=Environment.__iter__):
    """Copying the whole environment, as for a subprocess, decides nothing."""
    _listed[:] = names(environment)
    return iter(_listed.copy())


def _spare_hooks_the_libraries():
    """Each hook searches every module for its target's old value, which no library here holds."""
    from sglang.srt.plugins import hook_registry

    propagate = hook_registry._propagate_patch
    libraries = {name for name in sys.modules if "sglang" not in name}

    def among_the_rest(original, *arguments):
        is_sglangs = str(getattr(original, "__module__", "")).startswith("sglang.")
        rest = {name: it for name, it in sys.modules.items() if name not in libraries}
        with mock.patch.object(
            hook_registry, "sys", SimpleNamespace(modules=rest) if is_sglangs else sys
        ):
            return propagate(original, *arguments)

    hook_registry._propagate_patch = among_the_rest


_listed = []
given_environment = dict(os.environ)
gc.disable()
with mock.patch.multiple(Environment, __getitem__=_noting, __iter__=_listing):
    for module in MODULES:
        import_module(module)
imported_environment = dict(os.environ)
_spare_hooks_the_libraries()
inspect.getmodule(inspect.currentframe())  # fills a cache that registering an operator needs
# SGLang collects garbage several times while it starts, which would copy every page of a fork.
gc.freeze()
gc.enable()
