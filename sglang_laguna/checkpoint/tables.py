"""N-gram tables, which are so large that packs leave them out or keep them in a file apart."""

from __future__ import annotations

import re

from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.tensor_folder import TensorFolder

_PART = re.compile(r"\.shard_[0-9]+")


def check_tables(tensors: TensorFolder, spec: ModelSpec) -> None:
    """SGLang would serve whatever lay in a missing table's memory, and cast one of another type."""
    for name, dtype in spec.table_tensors.items():
        stored = tensors.get(name) or tensors.get(_PART.sub("", name))
        if stored is None:
            raise LagunaError(
                f"{tensors.model_dir}: the n-gram table's tensor {name} is missing. Some packs "
                "leave the tables out: add the source model's shards that hold them to the folder."
            )
        stored.require(dtype or stored.info.dtype, stored.info.shape)
