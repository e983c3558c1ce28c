"""Mistral 4 multiplies its queries by a factor that grows with their position.

SGLang's latent attention never does so in its unabsorbed form, which prompts take, nor in its
fused form for CPUs with AMX. In its absorbed form it does only on some backends, and FlashAttention
and FlashInfer are not among them.
"""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import Any

import torch

from sglang_laguna.backend import compat
from sglang_laguna.backend.compat import Hook, Original
from sglang_laguna.models.spec import ModelSpec

_KEY = "llama_4_scaling"
# Places in the state that SGLang prepares for absorbed attention.
_ROTARY_QUERIES, _LATENT_QUERIES, _FACTORS = 0, 2, 8


def query_scale_hooks(spec: ModelSpec) -> dict[str, Hook]:
    served_as = spec.family.served_as
    if not (scaling := served_as and served_as(spec.text_config).get(_KEY)):
        return {}
    beta, length = scaling["beta"], scaling["original_max_position_embeddings"]
    return {
        compat.PREPARE_UNABSORBED: partial(_with_scaled_queries, beta, length),
        compat.PREPARE_FUSED_ON_CPU: partial(_with_scaled_queries, beta, length),
        compat.ATTEND_ABSORBED: _attend_with_scaled_queries,
    }


def _attend_with_scaled_queries(original: Original, attention: Any, *state: Any) -> Any:
    """It takes the factors away, so that no backend applies them again."""
    if (factors := state[_FACTORS]) is not None:  # a draft of another family has none
        for queries in state[_ROTARY_QUERIES], state[_LATENT_QUERIES]:
            queries.mul_(factors)
    return original(attention, *state[:_FACTORS], None, *state[_FACTORS + 1 :])


def _with_scaled_queries(
    beta: float,
    length: int,
    original: Original,
    attention: Any,
    positions: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, ...]:
    queries, *others = original(attention, positions, *args, **kwargs)
    if not _applies_it(original):
        factors = 1 + beta * (positions // length).float().log1p()
        queries = (queries.float() * factors[:, None, None]).to(queries.dtype)
    return queries, *others


@cache
def _applies_it(original: Original) -> bool:
    """As a later SGLang may."""
    return _KEY in inspect.signature(original).parameters
