"""What the fork server of `warm.py` imports. Only it and its forks may import this."""

import gc
import os
from importlib import import_module
from unittest import mock

MODULES = (
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.registry",
    "sglang.srt.entrypoints.http_server",
    "sglang_laguna.checkpoint.hybrid",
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


_listed = []
given_environment = dict(os.environ)
gc.disable()
with mock.patch.multiple(Environment, __getitem__=_noting, __iter__=_listing):
    for module in MODULES:
        import_module(module)
imported_environment = dict(os.environ)
# SGLang collects garbage several times while it starts, which would copy every page of a fork.
gc.freeze()
gc.enable()
