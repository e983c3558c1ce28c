"""One rank's share of the weights outside the routed experts, as SGLang holds them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import torch

from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.convert.linears import Linear
from sglang_laguna.environment import wants_packed_linears
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.family import Config
from sglang_laguna.models.needless import is_never_built
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.tensor_folder import TensorFolder

_HALF = 2
# Every rank has these whole: routers, MLA's first projections, indexers and hyper-connections.
_REPLICATED = re.compile(
    r"\.(gate|router|q_a_proj|kv_a_proj_with_mqa|[fg]_a_proj|wq_a|wkv|indexer|compressor)\."
    r"|(^|[._])hc[._]|input_mix_weight"
)
# DeepSeek-V4 holds this one in 16 bits on most cards, however it is stored.
_WIDENED = ".wo_a.weight"
_KEYS_AND_VALUES = re.compile(r"self_attn\.[kv]_proj\.")
_LAYER = re.compile(r"layers\.([0-9]+)\.")


class Weight(NamedTuple):
    name: str
    nbytes: int
    shape: tuple[int, ...]
    decoding_adds: int = 0  # of `nbytes`


def stored_weights(tensors: TensorFolder, names: Iterable[str]) -> Iterator[Weight]:
    for name in names:
        dtype, shape, nbytes, _ = tensors.info(name)
        if name.endswith(_WIDENED) or (dtype == torch.float32 and name.endswith(".weight")):
            nbytes = _HALF * prod(shape)
        yield Weight(name, nbytes, tuple(shape))


def checkpoint_weights(checkpoint: Checkpoint) -> Iterator[Weight]:
    yield from stored_weights(checkpoint.tensors, checkpoint.layout.other_names)
    packed = checkpoint.packed_linears
    for module, matrix in checkpoint.layout.dense.items():
        if module in packed:
            yield Weight(f"{module}.weight", matrix.packed_bytes, matrix.shape)
        else:
            yield Weight(f"{module}.weight", matrix.decoded_bytes, matrix.shape, matrix.added_bytes)
    for module, table in checkpoint.layout.rows.items():
        nbytes = table.packed_bytes if module in checkpoint.packed_tables else table.decoded_bytes
        yield Weight(f"{module}.weight", nbytes, table.shape, nbytes - table.packed_bytes)


def encoded_weight(linear: Linear) -> Weight:
    name, decoded = f"{linear.module}.weight", _HALF * prod(linear.shape)
    if wants_packed_linears():
        return Weight(name, linear.nbytes, linear.shape)
    return Weight(name, decoded, linear.shape, decoded - linear.nbytes)


def described_weights(config: Config, spec: ModelSpec, hybrid: Collection[int]) -> Iterator[Weight]:
    """For a model without shards: those of transformers' class, at 16 bits."""
    from transformers import (
        CONFIG_MAPPING,
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    settings = {key: it for key, it in config.items() if key not in ("auto_map", "model_type")}
    maker: Any = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    if gap := spec.family.transformers_gap(spec.text_config):
        raise _needs_headers(gap)
    if config["model_type"] not in CONFIG_MAPPING:
        raise _needs_headers(f"transformers has no class for {config['model_type']}")
    try:
        with torch.device("meta"):
            model = maker.from_config(AutoConfig.for_model(config["model_type"], **settings))
    except Exception as error:  # a model's own code there may raise anything
        cause = str(error).strip().partition("\n")[0].rstrip(".:") or type(error).__name__
        raise _needs_headers(f"transformers cannot build the model ({cause})") from error
    for name, parameter in model.named_parameters():
        is_experts = parameter.dim() == 3 and len(parameter) == spec.num_experts
        if not (is_experts and (layer := _LAYER.search(name)) and int(layer[1]) in hybrid):
            yield Weight(name, _HALF * prod(parameter.shape), tuple(parameter.shape))


def rank_bytes(weights: Iterable[Weight], spec: ModelSpec, tp_size: int) -> int:
    return _rope_bytes(spec) + int(sum(it.nbytes * _share(it, spec, tp_size) for it in weights))


def decoding_adds(weights: Iterable[Weight], spec: ModelSpec, tp_size: int) -> int:
    return int(sum(it.decoding_adds * _share(it, spec, tp_size) for it in weights))


def _share(weight: Weight, spec: ModelSpec, tp_size: int) -> float:
    key_heads = spec.text_config.get("num_key_value_heads")
    # Only speculative decoding loads MTP layers.
    if spec.is_draft(weight.name) or is_never_built(spec, weight.name):
        return 0
    if len(weight.shape) < 2 or _REPLICATED.search(weight.name):
        return 1
    if _KEYS_AND_VALUES.search(weight.name) and isinstance(key_heads, int) and key_heads > 0:
        return 1 / min(tp_size, key_heads)
    # MLA keeps this matrix a second time, cut into its keys' and its values' halves.
    return (2 if ".kv_b_proj." in weight.name else 1) / tp_size


def _needs_headers(cause: str) -> LagunaError:
    return LagunaError(
        f"config.json alone does not give this model's sizes: {cause}. Give its hub id, "
        "of which only the shards' headers are fetched, or a folder that has the shards."
    )


def _rope_bytes(spec: ModelSpec) -> int:
    """SGLang keeps a table of cosines and sines in fp32 for each kind of layer."""
    config = spec.text_config
    rope = config.get("rope_parameters")
    kinds = [it for it in rope.values() if isinstance(it, dict)] if isinstance(rope, dict) else []
    try:
        size = config.get("head_dim") or spec.model_hidden // config["num_attention_heads"]
        channels = config.get("qk_rope_head_dim") or sum(
            size * ({**config, **kind}.get("partial_rotary_factor") or 1)
            for kind in kinds or [rope or {}]
        )
        return int(4 * float(config["max_position_embeddings"]) * float(channels))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return 0  # SGLang has defaults of its own, or refuses the config
