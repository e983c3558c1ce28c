"""What every way of lying on disk must tell. A layout knows nothing of ranks or kernels."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from sglang_laguna.checkpoint.dense import DenseTrellis
from sglang_laguna.checkpoint.layouts.published.settings import given_settings
from sglang_laguna.checkpoint.markers import CONFIG_KEY
from sglang_laguna.checkpoint.nvfp4_layouts import Nvfp4Layout
from sglang_laguna.checkpoint.stored import ExpertForm, StoredExpert
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.hub import Snapshot
from sglang_laguna.storage.tensor_file import StoredTensor
from sglang_laguna.storage.tensor_folder import TensorFolder


class LayerRecord(NamedTuple):
    """What a converter noted of a layer. `None` where the checkpoint does not say."""

    saliency: tuple[float, ...] | None = None  # by expert, as is the next
    routed_tokens: tuple[float, ...] | None = None
    uncalibrated_experts: int | None = 0


class Layout(ABC):
    """Made from the descriptions alone, which `open` then corrects by the tensors."""

    # Patterns of the small files, beside `config.json`, that describe such a checkpoint.
    description_files: ClassVar[tuple[str, ...]] = ()
    # Whether the descriptions alone give the experts' true encodings.
    describes_encodings: ClassVar[bool] = False
    name: str
    tier = "custom"
    is_ours = False  # `convert --bpw` wrote it, so its matrices have none of exllamav3's folds
    map_path: Path | None = None  # of a tier map
    flavour: Nvfp4Layout | None = None  # of an NVFP4 base
    forms: dict[int, tuple[ExpertForm, ...]]  # by hybrid layer and expert
    tensors: TensorFolder  # once open
    other_names: list[str]  # once open: the tensors outside the hybrid experts and `dense`

    def __init__(self, model_dir: Path, config: dict[str, Any], spec: ModelSpec) -> None:
        self.model_dir, self.config, self.spec = model_dir, config, spec
        self.dense: dict[str, DenseTrellis] = {}  # by module

    @classmethod
    @abstractmethod
    def recognises(cls, model_dir: Path, config: Mapping[str, Any]) -> bool: ...

    def fetch(self, snapshot: Snapshot) -> None:
        snapshot.fetch_shards()

    @abstractmethod
    def open(self, layers: Collection[int] | None) -> None:
        """Read and check the headers: those of `layers`, at least."""

    def open_headers(self) -> None:
        """As much of `open` as the headers of the folder's own shards allow."""
        self.open(None)

    @abstractmethod
    def find(self, layer: int, expert: int) -> StoredExpert: ...

    @property
    @abstractmethod
    def other_quantization(self) -> dict[str, Any] | None:
        """The `quantization_config` of everything but the hybrid experts and `dense`."""

    @property
    def unquantized_modules(self) -> list[str]:
        """Names or patterns of those that get 16-bit weights, whatever that description says."""
        return list(self.dense)

    def ignored_settings(self) -> list[str]:
        """A warning for each setting that asks for what such a checkpoint does not have."""
        return [
            f"{name} is ignored: {self.model_dir} is in the {self.name} layout, which has no tiers."
            for name in given_settings()
        ]

    @property
    def calibration(self) -> dict[str, Any] | None:
        """The converter's record of its calibration text."""
        record = (self.config.get(CONFIG_KEY) or {}).get("calibration")
        return record if isinstance(record, dict) else None

    def record(self, layer: int) -> LayerRecord:
        return LayerRecord()

    def tail_in_base(self, layer: int) -> list[int]:
        """The tail experts of which the checkpoint still has the NVFP4 original."""
        return []

    @property
    def moved_folders(self) -> dict[str, Path]:
        """Where the subfolders that a setting may move are now, by their usual names."""
        return {}

    @property
    def shares_vectors(self) -> bool:
        """Whether a layer's experts are known to have equal hidden-side vectors, unread."""
        return False

    def may_divide_up(self, layer: int) -> bool:
        return False

    @property
    def fingerprint(self) -> str:
        """Equal for checkpoints whose experts have equal forms."""
        names = {form: repr(form) for forms in self.forms.values() for form in forms}
        facts = [(layer, [names[form] for form in forms]) for layer, forms in self.forms.items()]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

    def _first_other_codes(self) -> StoredTensor | None:
        """A tensor outside the hybrid experts that only a description can explain."""
        tables = self.spec.table_tensors  # one of a fixed type is read whatever the description
        others = (self.tensors[name] for name in self.other_names if not tables.get(name))
        return next(filter(_holds_codes, others), None)


def _holds_codes(stored: StoredTensor) -> bool:
    dtype, shape = stored.info[:2]
    narrow = dtype.itemsize == 1 and dtype != torch.bool and len(shape) > 1
    return narrow or stored.name.endswith((".weight_packed", ".qweight"))
