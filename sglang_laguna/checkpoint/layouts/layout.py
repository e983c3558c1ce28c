"""What every way of lying on disk must tell. A layout knows nothing of ranks or kernels."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from sglang_laguna.checkpoint.dense import DenseTrellis
from sglang_laguna.checkpoint.layouts.published.settings import given_settings
from sglang_laguna.checkpoint.markers import CONFIG_KEY, refuse_mixed_conversions
from sglang_laguna.checkpoint.nvfp4_layouts import Nvfp4Layout
from sglang_laguna.checkpoint.stored import ExpertForm, StoredExpert, matrices_of
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.storage.hub import Snapshot
from sglang_laguna.storage.samples import sampled_digest
from sglang_laguna.storage.tensor_file import DerivedTensor
from sglang_laguna.storage.tensor_folder import TensorFolder


class LayerRecord(NamedTuple):
    """What a converter noted of a layer. `None` where the checkpoint does not say."""

    saliency: tuple[float, ...] | None = None  # by expert, as is the next
    routed_tokens: tuple[float, ...] | None = None
    uncalibrated_experts: int | None = 0


class Layout(ABC):
    """Whole from the descriptions alone, as dummy weights need. `open` corrects it by the files."""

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

    def __init__(self, model_dir: Path, config: dict[str, Any], spec: ModelSpec) -> None:
        self.model_dir, self.config, self.spec = model_dir, config, spec
        self.dense: dict[str, DenseTrellis] = {}  # by module
        self.other_names: list[str] = []  # the tensors outside the hybrid experts and `dense`
        self.inventory: list[str] = []  # the stored names, but only one of each layer's experts
        self.shards: list[Path] = []
        self.notes: list[str] = []  # what a user should know of the files
        self._headers_only = False
        self._map_digest = ""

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
        self._headers_only = True
        self._open_headers()

    def _open_headers(self) -> None:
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

    def files(self, layers: Collection[int] | None) -> list[Path]:
        """Those that hold weights, but for any that hold only other `layers`."""
        return self.shards

    @property
    def other_folders(self) -> list[Path]:
        """Those that may record hashes of its files, as the model's folder may."""
        return []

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

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the experts' forms and, where files were opened, of a sample of every tensor."""
        if self._headers_only:
            return None
        names = {form: repr(form) for forms in self.forms.values() for form in forms}
        facts = [(layer, [names[form] for form in forms]) for layer, forms in self.forms.items()]
        digest = hashlib.sha256(repr((self._map_digest, facts)).encode())
        if self.shards:
            for layer, forms in self.forms.items():
                digest.update(b"".join(self._sample(layer, expert) for expert in range(len(forms))))
            parts = (part for module in sorted(self.dense) for part in self.dense[module].parts)
            digest.update(sampled_digest(it for part in parts for it in part.stored.tensors))
            digest.update(sampled_digest(self.tensors[name] for name in sorted(self.other_names)))
        return digest.hexdigest()[:12]

    def _sample(self, layer: int, expert: int) -> bytes:
        return sample_expert(self.find(layer, expert))

    def _open_shards(self, unlisted: bool = False, conversion_id: object = None) -> None:
        self.tensors = TensorFolder(self.model_dir, unlisted=unlisted)
        self.shards, self.spec = self.tensors.shards, self.spec.named_as(self.tensors)
        self.notes += [f"{cause} That file is left out." for cause in self.tensors.skipped]
        refuse_mixed_conversions(self.tensors, conversion_id)

    def _experts_by_layer(self) -> dict[int | None, list[str]]:
        """The routed experts' tensors, and under `None` all others."""
        spec, tensors = self.spec, self.tensors
        counts = {it: spec.experts_in(it) for it in (*spec.sparse_layers, *spec.draft_layers)}
        by_layer: dict[int | None, list[str]] = defaultdict(list)
        for name in tensors.names:
            tensor = spec.parse(name)
            if tensor and tensor.expert >= counts.get(tensor.layer, tensor.expert + 1):
                count = counts[tensor.layer]
                raise tensors[name].fault(f"lies beyond config.json's {count} experts.")
            by_layer[tensor.layer if tensor else None].append(name)
        firsts = (names[0] for layer, names in by_layer.items() if layer is not None)
        self.inventory = [*firsts, *by_layer[None]]
        return by_layer

    def _restore(self, restored: Iterable[DerivedTensor]) -> list[str]:
        """Put these in the place of their sources. Returns their modules."""
        restored = list(restored)
        for tensor in restored:
            self.tensors.derive(tensor)
        names = dict.fromkeys([*self.other_names, *(tensor.name for tensor in restored)])
        self.other_names = [name for name in names if name in self.tensors]
        return [it.name.removesuffix(".weight") for it in restored if it.name.endswith(".weight")]

    def _refuse_unknown_experts(self) -> None:
        """Such as stacked ones, for which SGLang's hybrid layer has no parameter."""
        blocks = tuple(f"{self.spec.experts_module(layer)}." for layer in self.forms)
        for name in self.other_names:
            if name.startswith(blocks) and not name.endswith("e_score_correction_bias"):
                raise self.tensors[name].fault("is not part of any of that layer's experts.")


def sample_expert(expert: StoredExpert) -> bytes:
    return sampled_digest(it for matrix in matrices_of([expert]) for it in matrix.tensors)
