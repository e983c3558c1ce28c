"""What is known of a checkpoint's experts and other tensors, and how a format finds it out.

Neither knows anything of ranks or kernels.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from sglang_laguna.checkpoint.dense import DenseTrellis
from sglang_laguna.checkpoint.layouts.shards import Shards
from sglang_laguna.checkpoint.markers import CONFIG_KEY
from sglang_laguna.checkpoint.nvfp4_layouts import Nvfp4Layout
from sglang_laguna.checkpoint.rows import StoredRows
from sglang_laguna.checkpoint.stored import ExpertForm, StoredExpert, matrices_of
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.hub import Snapshot
from sglang_laguna.storage.samples import sampled_digest
from sglang_laguna.storage.tensor_folder import TensorFolder


class LayerRecord(NamedTuple):
    """What a converter noted of a layer. `None` where the checkpoint does not say."""

    saliency: tuple[float, ...] | None = None  # by expert, as is the next
    routed_tokens: tuple[float, ...] | None = None
    uncalibrated_experts: int | None = 0


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Layout(ABC):
    """As the files show it or, without `opened`, as the descriptions say, for dummy weights."""

    # Whether the descriptions alone give the experts' true encodings.
    describes_encodings: ClassVar[bool] = False

    name: str
    model_dir: Path
    config: dict[str, Any]
    spec: ModelSpec
    forms: Mapping[int, tuple[ExpertForm, ...]]  # by hybrid layer and expert
    # The `quantization_config` of everything but the hybrid experts and `dense`.
    other_quantization: dict[str, Any] | None
    # Names or patterns of the modules that get 16-bit weights, whatever that description says.
    unquantized_modules: Sequence[str] = ()
    dense: dict[str, DenseTrellis] = field(default_factory=dict)  # by module
    rows: dict[str, StoredRows] = field(default_factory=dict)  # tables in that format, by module
    # The tensors outside the hybrid experts, `dense` and `rows`.
    other_names: list[str] = field(default_factory=list)
    notes: Sequence[str] = ()  # what a user should know of the files and the settings
    opened: Shards | None = None
    headers_only: bool = False  # the tensors may be holes
    # `convert --bpw` wrote it, so its matrices have none of exllamav3's folds.
    is_ours: bool = False
    tier: str = "custom"
    map_path: Path | None = None  # of a tier map
    map_digest: str = ""
    flavour: Nvfp4Layout | None = None  # of an NVFP4 base

    @property
    def tensors(self) -> TensorFolder:
        if self.opened is None:
            raise LagunaError(f"{self.model_dir} was opened without its weights.")
        return self.opened.tensors

    @property
    def shards(self) -> list[Path]:
        return self.opened.tensors.shards if self.opened else []

    @property
    def inventory(self) -> list[str]:
        """The stored names, but only one of each layer's experts."""
        return self.opened.inventory if self.opened else []

    @abstractmethod
    def find(self, layer: int, expert: int) -> StoredExpert: ...

    def files(self, layers: Collection[int] | None) -> list[Path]:
        """Those that hold weights, but for any that hold only other `layers`."""
        return self.shards

    @property
    def other_folders(self) -> list[Path]:
        """Those that may record hashes of its files, as the model's folder may."""
        return []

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

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the experts' forms and, where files were opened, of a sample of every tensor."""
        if self.headers_only:
            return None
        names = {form: repr(form) for forms in self.forms.values() for form in forms}
        facts = [(layer, [names[form] for form in forms]) for layer, forms in self.forms.items()]
        digest = hashlib.sha256(repr((self.map_digest, facts)).encode())
        if self.shards:
            for layer, forms in self.forms.items():
                digest.update(b"".join(self._sample(layer, expert) for expert in range(len(forms))))
            parts = (part for module in sorted(self.dense) for part in self.dense[module].parts)
            digest.update(sampled_digest(it for part in parts for it in part.stored.tensors))
            for module in sorted(self.rows):
                digest.update(sampled_digest(self.rows[module].tensors))
            digest.update(sampled_digest(self.tensors[name] for name in sorted(self.other_names)))
        return digest.hexdigest()[:12]

    def _sample(self, layer: int, expert: int) -> bytes:
        return sample_expert(self.find(layer, expert))


class Opener(ABC):
    """One way of lying on disk. Making one reads and checks a folder's descriptions."""

    # Patterns of the small files, beside `config.json`, that describe such a checkpoint.
    description_files: ClassVar[tuple[str, ...]] = ()
    # The environment variables that only such a checkpoint obeys.
    settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, model_dir: Path, config: dict[str, Any], spec: ModelSpec) -> None:
        self.model_dir, self.config, self.spec = model_dir, config, spec

    @classmethod
    @abstractmethod
    def recognises(cls, model_dir: Path, config: Mapping[str, Any]) -> bool: ...

    @classmethod
    def is_meant(cls, model_dir: Path) -> bool:
        """Whether a folder that it recognises is a checkpoint, and not a model to convert."""
        return True

    def fetch(self, snapshot: Snapshot) -> None:
        snapshot.fetch_shards()

    @abstractmethod
    def described(self) -> Layout:
        """What the descriptions say."""

    @abstractmethod
    def open(self, layers: Collection[int] | None) -> Layout:
        """Read and check the headers: those of `layers`, at least."""

    def open_headers(self) -> Layout:
        """As much of `open` as the headers of the folder's own shards allow."""
        return self.open(None)


def sample_expert(expert: StoredExpert) -> bytes:
    return sampled_digest(it for matrix in matrices_of([expert]) for it in matrix.tensors)
