"""The tensors outside the hybrid experts, which SGLang loads, as far as their headers tell."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

import torch

from sglang_laguna.checkpoint.dense import DenseTrellis, replaced_names
from sglang_laguna.checkpoint.trellis import MARKER_DTYPES
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.tensor_file import StoredTensor, describe
from sglang_laguna.storage.tensor_folder import TensorFolder

WEIGHT_SCALES = (
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "scale",
)
IGNORE_KEYS = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")
_CODES = ("weight_packed", "qweight", "weight")


def without_trellises(
    tensors: TensorFolder, names: Iterable[str], dense: dict[str, DenseTrellis]
) -> list[str]:
    """Less the `dense` matrices, and what a converter left beside them of their originals."""
    gone = set(replaced_names(dense))
    gone |= {f"{module}.{suffix}" for module in dense for suffix in (*_CODES, *WEIGHT_SCALES)}
    unmarked = {part.module for it in dense.values() for part in it.parts if not part.stored.marker}
    others = [name for name in names if name not in gone]
    for stored in (tensors[name] for name in others if name.rpartition(".")[0] in unmarked):
        if stored.info.dtype in MARKER_DTYPES and prod(stored.info.shape) == 1:
            raise stored.fault("names an unknown codebook.")
    return others


def first_codes(
    tensors: TensorFolder, spec: ModelSpec, names: Iterable[str]
) -> StoredTensor | None:
    """A tensor that only a description can explain. SGLang reads a table whatever that says."""
    tables = spec.table_tensors
    return next(filter(_holds_codes, (tensors[it] for it in names if it not in tables)), None)


def check_scales_are_read(
    tensors: TensorFolder,
    spec: ModelSpec,
    names: Iterable[str],
    description: Mapping[str, Any] | None,
) -> None:
    """SGLang builds a 16-bit layer without scales, and its loaders pass over any that they meet."""
    lists = ((description or {}).get(key) for key in IGNORE_KEYS)
    plain = {str(module) for listed in lists if isinstance(listed, list) for module in listed}
    tables = {name.rpartition(".")[0].partition(".shard_")[0] for name in spec.table_tensors}
    for name in names:
        module, _, suffix = name.rpartition(".")
        if suffix not in WEIGHT_SCALES or module in tables or spec.is_draft(name):
            continue
        weight = next(filter(None, (tensors.get(f"{module}.{it}") for it in _CODES)), None)
        if suffix == "scale" and not (weight and len(weight.info.shape) == 2):
            continue  # a parameter in its own right
        if weight is None:
            raise tensors[name].fault(f"is a scale, but {module}.weight is missing.")
        if not _holds_codes(weight):
            raise tensors[name].fault(
                f"is a scale, but {weight.name} is {describe(*weight.info[:2])}, to which nothing "
                "would apply it; remove the scale if that weight already includes it."
            )
        if module in plain:
            raise tensors[name].fault(f"is a scale, but config.json calls {module} unquantized.")


def _holds_codes(stored: StoredTensor) -> bool:
    dtype, shape = stored.info[:2]
    narrow = dtype.itemsize == 1 and dtype != torch.bool and len(shape) > 1
    return narrow or stored.name.endswith((".weight_packed", ".qweight"))
