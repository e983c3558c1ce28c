"""SGLang's own sizing of its KV cache, run for a card that need not be here. No server imports it.

It is the one user of SGLang's private names outside `compat.py`: if one moves, `fit` says that the
cache's size is not known, and no answer changes.
"""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from sglang_laguna.units import GIB, MIB

_CAPACITY_READERS = ("arg_groups.memory_hook", "arg_groups.model_overrides.qwen3_vl")
_PREFILL_GRAPHS = "sglang.srt.model_executor.cuda_graph_config.default_prefill_backend"
# How SGLang says that memory is short. It has no exception for that.
_TOO_LITTLE = ("Not enough", "no GPU memory", "too small", "cannot hold", "leaves no room")


class UnknownCache(Exception):
    """SGLang cannot size this model's cache without a server."""


@dataclass(frozen=True)
class Card:
    total_bytes: int  # as nvidia-smi gives it
    capability: tuple[int, int] = (9, 0)


class CacheSizer:
    """For the model in `folder`, of which only `config.json` is read, and one type of cache."""

    def __init__(
        self, folder: Path, card: Card, tp_size: int, cache_type: str, mem_fraction: float | None
    ) -> None:
        self._card = card
        with self._on_the_card():
            from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
            from sglang.srt.environ import envs
            from sglang.srt.server_args import ServerArgs

            self._arguments = ServerArgs(
                model_path=str(folder),
                device="cuda",
                tp_size=tp_size,
                kv_cache_dtype=cache_type,
                mem_fraction_static=mem_fraction,
            )
            self._arguments.resolve_once()
            resolved = resolving_view(self._arguments)
            self._model = model_config_of(self._arguments)
            self._cache_type: str = resolved.kv_cache_dtype  # some models have only one
            is_fp8 = self._cache_type.startswith("fp8")
            self.dtype: torch.dtype = torch.float8_e4m3fn if is_fp8 else self._model.dtype
            self.mem_fraction: float = resolved.mem_fraction_static
            self.prefill_rows: int = resolved.chunked_prefill_size
            on_host = {
                ".ngram_embedding.": resolved.ple_offload_embedding,
                ".engram.embed.": envs.SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE.get(),
            }
            # Parts of the names of the n-gram tables that it keeps in the host's memory.
            self.host_tables = [name for name, offloaded in on_host.items() if offloaded]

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
        return KVCacheConfigurator(
            device="cuda",
            gpu_id=0,
            attn_dp_size=1,
            pp_size=1,
            pp_group=_NoGroup,
            model=None,
            model_config=model,
            server_args=self._arguments,
            kv_cache_dtype=self.dtype,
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
            req_to_token_pool=None,
            token_to_kv_pool_allocator=None,
            memory_pool_config=None,
        )

    @contextmanager
    def _on_the_card(self) -> Iterator[None]:
        """Answers SGLang's questions about the machine, and keeps its logs and settings in."""
        major, minor = capability = self._card.capability
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(patch.dict(os.environ))
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
            try:
                from sglang.srt.runtime_context import override_platform

                for module in _CAPACITY_READERS:
                    name = f"sglang.srt.{module}.get_device_memory_capacity"
                    stack.enter_context(patch(name, return_value=self._card.total_bytes / MIB))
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
            except Exception as error:  # a model's own code there may raise anything
                cause = " ".join(str(error).split()).partition(". ")[0]
                raise UnknownCache(f"{type(error).__name__}: {cause}") from error


class _NoGroup:
    """Stands for the process groups, through which ranks would agree on their least free memory."""

    cpu_group = None
    rank_in_group = 0
    world_size = 1
