"""SGLang's own sizing of its KV cache, run for a card that need not be here. No server imports it.

It is the one user of SGLang's private names outside `compat.py`: if one moves, `fit` says that the
cache's size is not known, and no answer changes.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.units import GIB, MIB

_CACHE_TYPES = ("auto", "fp8_e4m3")
_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_AMPLE_BYTES = 1024 * GIB
_CAPACITY_READERS = ("arg_groups.memory_hook", "arg_groups.model_overrides.qwen3_vl")
_PREFILL_GRAPHS = "sglang.srt.model_executor.cuda_graph_config.default_prefill_backend"
# How SGLang says that memory is short. It has no exception for that.
_TOO_LITTLE = ("Not enough", "no GPU memory", "too small", "cannot hold", "leaves no room")


class UnknownCache(Exception):
    """SGLang cannot size this model's cache without a server."""


@dataclass(frozen=True)
class TargetCard:
    total_bytes: int  # as nvidia-smi gives it
    capability: tuple[int, int] = (9, 0)
    unified: bool = False  # it shares the host's memory


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """The fields of `ServerArgs` that these change. What the server would refuse is refused."""
    with _quietly():
        from sglang.srt.server_args import ServerArgs

        from sglang_laguna.backend.refusals import check_arguments

        parser = FlagParser(add_help=False)
        ServerArgs.add_cli_args(parser)
        usual, given = (parser.parse_args(["--model-path", "MODEL", *it]) for it in ((), flags))
        check_arguments(ServerArgs.from_cli_args(given))
    return {name: value for name, value in vars(given).items() if value != getattr(usual, name)}


def cache_sizers(
    config: dict[str, Any], card: TargetCard, settings: dict[str, Any]
) -> tuple[dict[str, CacheSizer], str | None]:
    """By the type's name, the caches that SGLang can size; and why it cannot size another."""
    sizers, unknown = dict[str, CacheSizer](), None
    types = [settings["kv_cache_dtype"]] if "kv_cache_dtype" in settings else _CACHE_TYPES
    with tempfile.TemporaryDirectory(prefix="sglang-laguna-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_plain(config)))
        for cache_type in types:
            given = settings | {
                "model_path": folder,
                "device": "cuda",
                "kv_cache_dtype": cache_type,
            }
            try:
                sizer = CacheSizer(config["model_type"], card, given)
                sizer.tokens(0, _AMPLE_BYTES)
            except UnknownCache as error:
                unknown = unknown or str(error).replace(folder, "MODEL")
            else:
                sizers[sizer.name] = sizer
    return sizers, unknown


class CacheSizer:
    """For one type of cache. `settings` are fields of `ServerArgs`."""

    def __init__(self, model_type: str, card: TargetCard, settings: dict[str, Any]) -> None:
        self._card = card
        with self._on_the_card():
            from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
            from sglang.srt.server_args import ServerArgs

            _stand_in_for_own_code(model_type)
            self._arguments = ServerArgs(**settings)
            self._arguments.resolve_once()
            resolved = resolving_view(self._arguments)
            self._model = model_config_of(self._arguments)
            self._cache_type: str = resolved.kv_cache_dtype  # some models have only one
            self._dtype = (
                self._model.dtype if self._cache_type == "auto" else _DTYPES[self._cache_type]
            )
            is_fp8 = self._cache_type.startswith("fp8")
            self.name = self._cache_type if is_fp8 else str(self._dtype).removeprefix("torch.")
            self.mem_fraction: float = resolved.mem_fraction_static
            self.prefill_rows: int = resolved.chunked_prefill_size
            # By a part of their names, the n-gram tables that lie on the "host" or in a "file".
            self.table_places: dict[str, str] = {}
            if resolved.ple_offload_embedding:
                in_file = resolved.ple_offload_backend == "file"
                self.table_places[".ngram_embedding."] = "file" if in_file else "host"
            if _engram_is_on_host(resolved):
                self.table_places[".engram.embed."] = "host"

    def tokens(self, free_before: int, free_after: int) -> int:
        """What the server logs as `max_total_num_tokens`, by the free bytes around loading."""
        with self._on_the_card():
            from sglang.srt import runtime_context
            from sglang.srt.mem_cache import kv_cache_configurator

            # Sizing writes into the context, so each answer needs a new one.
            ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
            context = runtime_context.create_context(self._arguments, role="scheduler", ranks=ranks)
            free = patch.object(
                kv_cache_configurator, "get_available_gpu_memory", return_value=free_after / GIB
            )
            with (
                runtime_context.use_context(context),
                context.parallel.override(world_group=_NoGroup, pp_group=_NoGroup),
                free,
                patch.object(kv_cache_configurator, "gc"),
            ):
                try:
                    pools = self._configurator()._resolve_memory_pool_config(free_before / GIB)
                except (RuntimeError, ValueError) as error:
                    if any(words in str(error) for words in _TOO_LITTLE):
                        return 0
                    raise
            pools = pools[0] if isinstance(pools, tuple) else pools  # a pair after 0.5.23
            return int(pools.max_total_num_tokens)

    def _configurator(self) -> Any:
        from sglang.srt.configs.model_config import AttentionArch
        from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
        from sglang.srt.model_executor.model_runner_components import layer_setup
        from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
            SpecAuxHiddenStateConfig,
        )
        from sglang.srt.runtime_context import get_schedule
        from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

        model = self._model
        pools = (it.name for it in fields(KVCacheConfigurator) if it.name.endswith("_pool"))
        return KVCacheConfigurator(
            device="cuda",
            gpu_id=0,
            attn_dp_size=1,
            pp_size=1,
            pp_group=_NoGroup,
            model=None,
            model_config=model,
            server_args=self._arguments,
            kv_cache_dtype=self._dtype,
            kv_cache_dtype_str=self._cache_type,
            model_dtype=model.dtype,
            page_size=get_schedule().page_size,
            sliding_window_size=model.sliding_window_size if model.is_hybrid_swa else None,
            spec_algorithm=SpeculativeAlgorithm.from_string(None),
            is_draft_worker=False,
            post_capture_kv_active=False,
            spec_aux_config=SpecAuxHiddenStateConfig(),
            is_hybrid_swa=model.is_hybrid_swa,
            is_hybrid_swa_compress=model.is_hybrid_swa_compress,
            use_mla_backend=model.attention_arch == AttentionArch.MLA,
            layer_info=layer_setup.resolve_layer_indices(
                model=None, model_config=model, is_draft_worker=False
            ),
            forward_stream=None,
            token_to_kv_pool_allocator=None,
            memory_pool_config=None,
            **dict.fromkeys(pools),
        )

    @contextmanager
    def _on_the_card(self) -> Iterator[None]:
        with _quietly():
            try:
                with as_if_on(self._card):
                    yield
            except Exception as error:  # a model's own code there may raise anything
                cause = " ".join(str(error).split()).partition(". ")[0]
                raise UnknownCache(f"{type(error).__name__}: {cause}") from error


@contextmanager
def as_if_on(card: TargetCard) -> Iterator[None]:
    """Answers SGLang's questions about the machine."""
    from sglang.srt.runtime_context import override_platform

    major, minor = capability = card.capability
    with ExitStack() as stack:
        for module in _CAPACITY_READERS:
            name = f"sglang.srt.{module}.get_device_memory_capacity"
            stack.enter_context(patch(name, return_value=card.total_bytes / MIB))
        stack.enter_context(
            patch.object(torch.cuda, "get_device_capability", return_value=capability)
        )
        stack.enter_context(patch(_PREFILL_GRAPHS, return_value="breakable"))
        platform = override_platform(
            is_cuda=True,
            is_sm90=major == 9,
            is_hopper_with_cuda_12_3=major == 9,
            is_sm100=major == 10,
            is_sm120=major == 12,
            is_blackwell=major >= 10,
            device_sm=10 * major + minor,
            device_capability=capability,
        )
        stack.enter_context(platform)
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """Keeps SGLang's logs, warnings and settings in."""
    was_disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), patch.dict(os.environ):
            yield
    finally:
        logging.disable(was_disabled)


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    """Neither how the weights are stored nor the model's own code changes the cache's size."""
    return {
        key: _plain(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "attention_projection_layout", "auto_map")
    }


def _stand_in_for_own_code(model_type: str) -> None:
    """A config class that comes with the model, as MiMo-V2's does, only holds the file's values."""
    from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

    if model_type not in CONFIG_MAPPING:
        plain = type("PlainConfig", (PretrainedConfig,), {"model_type": model_type})
        AutoConfig.register(model_type, plain)


def _engram_is_on_host(resolved: Any) -> bool:
    from sglang.srt.environ import envs

    if hasattr(envs, "SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE"):  # 0.5.23
        return bool(envs.SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE.get())
    return resolved.engram_config is not None and resolved.engram_config.placement == "cpu"


class FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LagunaError(f"SGLang does not take these flags: {message}")


class _NoGroup:
    """Stands for the process groups, through which ranks would agree on their least free memory."""

    cpu_group = None
    rank_in_group = 0
    world_size = 1
